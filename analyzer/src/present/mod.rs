//! One renderer for each format of each command. Each makes the names from a trace inert in its format.

mod bundle;
mod comparison;
pub mod explanation;
mod html;
pub mod layer_table;
pub mod listing;
mod markdown;
mod overview;
pub mod plot;
mod recovery;
mod table;
mod text;
mod verdict;

pub use bundle::{readme, shared};
pub use comparison::comparison;
pub use html::html;
pub use markdown::markdown;
pub use recovery::recovery;
pub use text::{text, wrote};

use crate::support::words::printable;

/// serde leaves some of the letters that a terminal acts on as they are.
pub fn json(value: &impl serde::Serialize) -> serde_json::Result<String> {
    let inert = |letter: char| match letter.to_string() {
        plain if letter.is_ascii() && letter != '\x7f' || printable(&plain) == plain => plain,
        _ => format!("\\u{:04x}", u32::from(letter)),
    };
    Ok(serde_json::to_string_pretty(value)?.chars().map(inert).collect::<String>() + "\n")
}
