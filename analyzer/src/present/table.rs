//! Columns for a terminal.

use super::text::FAINT;
use crate::support::words::printable;

/// One long name must not push every row's numbers off the screen.
const WIDEST: usize = 60;

/// The lines of a table, less the columns that are empty. Those from `numbers` on are set to the right.
pub fn table(headings: &[&str], rows: &[Vec<String>], numbers: usize) -> Vec<String> {
    let rows: Vec<Vec<String>> = rows.iter().map(|row| row.iter().map(|cell| printable(cell)).collect()).collect();
    let width = |(column, heading): (usize, &&str)| {
        let widest = rows.iter().map(|row| row[column].chars().count()).max().filter(|widest| *widest > 0)?;
        Some((column, widest.max(heading.len()).min(WIDEST)))
    };
    let widths: Vec<_> = headings.iter().enumerate().filter_map(width).collect();
    let line = |cells: Vec<&str>| {
        let padded = widths.iter().map(|&(column, width)| match cells[column] {
            cell if column < numbers => format!("{cell:width$}"),
            cell => format!("{cell:>width$}"),
        });
        padded.collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    let heading = format!("{FAINT}{}{FAINT:#}", line(headings.to_vec()));
    [heading].into_iter().chain(rows.iter().map(|row| line(row.iter().map(String::as_str).collect()))).collect()
}
