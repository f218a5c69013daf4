//! Holds the tables in `docs/format.md` against the declarations that they are generated from.

use std::{env, fs};

use strum::{EnumMessage, IntoEnumIterator};

use crate::roles::{ModuleRole, OptimizerFamily};
use crate::signals;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/format.md");

/// A table's heading, and its rows.
type Table = (&'static str, String);

fn signals() -> Table {
    let row = |signal: &signals::Signal| {
        let (scope, sharing): (&str, &str) = (signal.scope.into(), signal.sharing.into());
        format!("| `{}` | {scope} | {} | {} |\n", signal.name, sharing.replace('_', " "), signal.meaning)
    };
    ("| Signal | Scope | Shared | Meaning |\n|---|---|---|---|\n", signals::ALL.iter().map(row).collect())
}

fn variants<T: IntoEnumIterator + EnumMessage + Copy + Into<&'static str>>(heading: &'static str) -> Table {
    let row = |variant: T| format!("| `{}` | {} |\n", variant.into(), variant.get_documentation().unwrap());
    (heading, T::iter().map(row).collect())
}

/// The page with the rows under a table's heading replaced.
fn with_table(page: String, (heading, rows): Table) -> String {
    let (before, rest) = page.split_once(heading).unwrap_or_else(|| panic!("the page lacks the table {heading}"));
    let after: String = rest.split_inclusive('\n').skip_while(|line| line.starts_with('|')).collect();
    [before, heading, &rows, &after].concat()
}

#[test]
fn the_page_lists_every_signal_role_and_family() {
    let page = fs::read_to_string(PAGE).unwrap().replace("\r\n", "\n");
    let tables = [
        signals(),
        variants::<ModuleRole>("| Module role | Meaning |\n|---|---|\n"),
        variants::<OptimizerFamily>("| Optimizer family | Meaning |\n|---|---|\n"),
    ];
    let generated = tables.into_iter().fold(page.clone(), with_table);
    if env::var_os("UPDATE_DOCS").is_some() {
        return fs::write(PAGE, generated).unwrap();
    }
    assert!(page == generated, "docs/format.md is out of date; run `UPDATE_DOCS=1 cargo test -p traintape-schemas`");
}
