//! Gives each of the user's names a neutral one. An alias suggests the same [roles](NameRole) as its original.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use traintape_schemas::Text;
use traintape_schemas::roles::NameRole;
use traintape_schemas::signals::Signal;

use super::vocabulary::{CLASSES, EXCEPTIONS, LOSS_FUNCTIONS, OPTIMIZERS, PARTS, ROWS, SCALARS, SETTINGS, has};
use crate::model::is_unlisted;

/// A longer number is an id rather than a position.
const LONGEST_POSITION: usize = 5;

/// Each has names of its own.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Namespace {
    /// A part of the path of a module, parameter or buffer; or an optimizer, whose name may begin one.
    Part,
    Class,
    OptimizerClass,
    Exception,
    Scalar,
    Function,
    Evaluation,
    Setting,
    Row,
}

fn is_position(text: &str) -> bool {
    text.len() <= LONGEST_POSITION && text.bytes().all(|byte| byte.is_ascii_digit())
}

impl Namespace {
    fn is_public(self, name: &str) -> bool {
        match self {
            Self::Part => {
                // A recurrent layer's, as in `weight_ih_l0_reverse`.
                let numbered = name.strip_suffix("_reverse").unwrap_or(name).rsplit_once("_l");
                let stem = numbered.filter(|(_, layer)| is_position(layer)).map_or(name, |(stem, _)| stem);
                is_position(name) || has(PARTS, stem) || has(CLASSES, name) || has(OPTIMIZERS, name)
            }
            Self::Class => name.is_empty() || has(CLASSES, name),
            Self::OptimizerClass => name.is_empty() || has(OPTIMIZERS, name),
            Self::Exception => has(EXCEPTIONS, name),
            Self::Scalar => has(SCALARS, name) || has(LOSS_FUNCTIONS, name),
            Self::Function => has(LOSS_FUNCTIONS, name),
            Self::Evaluation => false,
            Self::Setting => has(SETTINGS, name),
            Self::Row => has(ROWS, name) || Signal::named(name).is_some(),
        }
    }

    fn alias(self, name: &str, number: &str) -> String {
        match self {
            Self::Part => {
                let alias = NameRole::carry_over(NameRole::OF_TENSORS, name, format!("part{number}"));
                if is_unlisted(name) { format!("<{alias}>") } else { alias }
            }
            Self::Class => format!("Class{number}"),
            Self::OptimizerClass => format!("Optimizer{number}"),
            Self::Exception => format!("Error{number}"),
            Self::Scalar => NameRole::carry_over(NameRole::OF_SCALARS, name, format!("scalar{number}")),
            Self::Function => NameRole::carry_over(NameRole::OF_LOSS_FUNCTIONS, name, format!("function{number}")),
            Self::Evaluation => format!("evaluation{number}"),
            Self::Setting => format!("setting{number}"),
            Self::Row => format!("signal{number}"),
        }
    }
}

#[derive(Default)]
struct Aliases {
    known: HashMap<String, Text>,
    count: usize,
    digits: usize,
}

#[derive(Default)]
pub struct Names {
    spaces: HashMap<Namespace, Aliases>,
    paths: HashMap<String, Text>,
    /// From each new name that was used to the old one.
    pub key: BTreeMap<String, String>,
}

/// The recorder numbers namesakes, as in `Adam#2`.
fn split_number(name: &str) -> (&str, &str) {
    name.rfind('#').filter(|at| is_position(&name[at + 1..])).map_or((name, ""), |at| name.split_at(at))
}

impl Names {
    /// Numbers these in their alphabetical order, since that breaks the rules' ties.
    pub fn reserve<'a>(&mut self, space: Namespace, names: impl IntoIterator<Item = &'a str>) {
        let names: BTreeSet<_> = names.into_iter().map(|name| split_number(name).0).collect();
        let own: Vec<_> = names.into_iter().filter(|name| !space.is_public(name)).collect();
        self.spaces.entry(space).or_default().digits = own.len().to_string().len();
        own.into_iter().for_each(|name| _ = self.alias(space, name));
    }

    fn alias(&mut self, space: Namespace, name: &str) -> Text {
        if let Some(known) = self.spaces.entry(space).or_default().known.get(name) {
            return known.clone();
        }
        let alias: Text = match split_number(name) {
            (_, "") if space.is_public(name) => name.into(),
            (_, "") => {
                let aliases = self.spaces.entry(space).or_default();
                aliases.count += 1;
                space.alias(name, &format!("{:01$}", aliases.count, aliases.digits)).into()
            }
            (stem, number) => format!("{}{number}", self.alias(space, stem)).into(),
        };
        self.spaces.entry(space).or_default().known.insert(name.into(), alias.clone());
        alias
    }

    fn noted(&mut self, alias: Text, name: &str) -> Text {
        if *alias != *name && !self.key.contains_key(&*alias) {
            self.key.insert(alias.to_string(), name.into());
        }
        alias
    }

    pub fn of(&mut self, space: Namespace, name: &str) -> Text {
        let alias = self.alias(space, name);
        self.noted(alias, name)
    }

    /// Part by part, so that what lay within a module still does.
    pub fn of_path(&mut self, path: &str) -> Text {
        if let Some(known) = self.paths.get(path) {
            return known.clone();
        }
        let alias = path.split('.').map(|part| self.alias(Namespace::Part, part)).collect::<Vec<_>>().join(".");
        let alias = self.noted(alias.into(), path);
        self.paths.insert(path.into(), alias.clone());
        alias
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_keeps_its_structure_and_the_librarys_words() {
        let mut names = Names::default();
        names.reserve(Namespace::Part, ["tower", "gate_weight"]);
        let paths = [
            "",
            "tower.3.weight_ih_l0",
            "tower.gate_weight",
            "tower#2.<Mine>.bias",
            "Adam.param_groups.0.1",
            "tower.20240101",
        ];
        let aliases = [
            "",
            "part2.3.weight_ih_l0",
            "part2.part1_weight",
            "part2#2.<part3>.bias",
            "Adam.param_groups.0.1",
            "part2.part4",
        ];
        assert_eq!(paths.map(|path| names.of_path(path).to_string()), aliases);
        assert_eq!(names.key["part2.part1_weight"], "tower.gate_weight");
    }

    #[test]
    fn a_class_keeps_no_word_and_a_scalar_keeps_its_role() {
        let mut names = Names::default();
        let given = [
            (Namespace::Class, "LlamaRMSNorm"),
            (Namespace::OptimizerClass, "FusedAdam"),
            (Namespace::Scalar, "mine/dev_loss"),
        ];
        assert_eq!(
            given.map(|(space, name)| names.of(space, name).to_string()),
            ["Class1", "Optimizer1", "scalar1_val_loss"]
        );
    }
}
