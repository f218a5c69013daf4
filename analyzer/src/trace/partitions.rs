//! The columns that a partitioned table keeps in the names of its folders, as in `kind=grad/part-0.parquet`.

use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;
use traintape_schemas::{Kind, Phase, Role, column};

/// What Hive, and the tools that follow it, write for null.
const NULL: &str = "__HIVE_DEFAULT_PARTITION__";

/// A column that has one value throughout a file.
#[derive(Clone, Debug, PartialEq)]
pub struct FolderColumn {
    pub column: String,
    pub value: Option<String>,
}

fn decoded(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

impl FolderColumn {
    /// Reads a folder's name of the form `column=value`.
    pub fn of_folder(folder: &str) -> Option<Self> {
        let (column, value) = folder.split_once('=').filter(|(column, _)| !column.is_empty())?;
        // Older versions of DuckDB write NULL, which could also be a module's name.
        let is_null = value == NULL || (value == "NULL" && column != column::NAME);
        Some(Self { column: decoded(column), value: (!is_null).then(|| decoded(value)) })
    }

    pub fn is_of_the_format(&self) -> bool {
        column::ALL.contains(&self.column.as_str())
    }
}

/// Whether a file has one of the names that Spark, Dask, pyarrow, polars and DuckDB give to a table's parts.
pub fn is_named_like_a_part(path: &Path) -> bool {
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    let number = ["part-", "part.", "data_"].iter().find_map(|prefix| stem.strip_prefix(prefix)).unwrap_or_default();
    number.starts_with(|letter: char| letter.is_ascii_digit()) || stem.starts_with("00000")
}

/// The folders above a file, the nearest first.
fn folders(path: &Path) -> impl Iterator<Item = String> {
    path.ancestors().skip(1).map_while(Path::file_name).map(|name| name.to_string_lossy().into_owned())
}

/// pyarrow by default names a folder by the value alone. It is of the one lacking column that could hold it.
fn column_for(value: &str, lacking: &[&'static str]) -> Option<&'static str> {
    let fits = |name: &&&str| match **name {
        column::KIND => value.parse::<Kind>().is_ok(),
        column::PHASE => value.parse::<Phase>().is_ok(),
        column::ROLE => value.parse::<Role>().is_ok(),
        _ => value.parse::<u64>().is_ok() && ![column::NAME, column::OPTIMIZER].contains(name),
    };
    match (&lacking.iter().filter(fits).collect::<Vec<_>>()[..], lacking) {
        ([only], _) => Some(**only),
        (_, [only @ (column::KIND | column::NAME | column::OPTIMIZER)]) => Some(*only),
        _ => None,
    }
}

/// What the folders above a file say of its rows.
#[derive(Clone, Debug, Default)]
pub struct Partition {
    /// Only of columns that the file does not have itself.
    pub constants: Vec<FolderColumn>,
    /// How many of the folders above the file belong to the table.
    depth: usize,
}

impl Partition {
    /// `given` is the path that the user gave. Its own folders add no columns but the format's.
    pub fn of(path: &Path, given: &Path, has_column: impl Fn(&str) -> bool) -> Self {
        use column::*;
        let below_given = path.components().count().saturating_sub(given.components().count() + 1);
        let mut lacking = vec![RANK, STEP, PASS, PHASE, BACKWARD, OPTIMIZER, KIND, NAME, ROLE, CALL, INDEX];
        lacking.retain(|name| !has_column(name) && is_named_like_a_part(path));
        let mut partition = Self::default();
        for folder in folders(path) {
            let by_value = || {
                let value = decoded(&folder);
                let column = column_for(&value, &lacking).filter(|_| partition.depth < below_given)?;
                Some(FolderColumn { column: column.into(), value: Some(value) })
            };
            let Some(constant) = FolderColumn::of_folder(&folder).or_else(by_value) else { break };
            let is_known = partition.constants.iter().any(|known| known.column == constant.column);
            let is_the_tables = constant.is_of_the_format() || partition.depth < below_given;
            lacking.retain(|name| *name != constant.column);
            partition.depth += 1;
            if is_the_tables && !is_known && !has_column(&constant.column) {
                partition.constants.push(constant);
            }
        }
        partition
    }

    /// The folder that holds the whole table, which the file at `path` is a part of.
    pub fn root(&self, path: &Path) -> PathBuf {
        path.ancestors().nth(self.depth + 1).unwrap_or(Path::new("")).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn constants(path: &str, lacking: &[&str]) -> Vec<(String, Option<String>)> {
        let partition = Partition::of(Path::new(path), Path::new("lr=1/parts"), |name| !lacking.contains(&name));
        partition.constants.into_iter().map(|constant| (constant.column, constant.value)).collect()
    }

    #[test]
    fn a_folder_gives_only_a_column_that_the_file_lacks() {
        let path = "lr=1/parts/rank=1/name=logged%2Floss/phase=__HIVE_DEFAULT_PARTITION__/a.parquet";
        let expected = [("phase".into(), None), ("name".into(), Some("logged/loss".into()))];
        assert_eq!(constants(path, &["name", "phase", "lr"]), expected);
    }

    #[test]
    fn a_bare_number_is_not_guessed_at() {
        assert_eq!(constants("lr=1/parts/3/part-0.parquet", &["step"]), [("step".into(), Some("3".into()))]);
        assert_eq!(constants("lr=1/parts/0/3/part-0.parquet", &["step", "rank"]), []);
    }
}
