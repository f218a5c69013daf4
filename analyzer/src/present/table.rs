//! Columns for a terminal.

use unicode_width::UnicodeWidthStr;

use super::text::FAINT;
use crate::support::words::printable;

/// One long name must not push every row's numbers off the screen.
const WIDEST: usize = 60;

/// The spaces that fill a cell to a width. `format!` would count characters, and a CJK character or
/// an emoji takes two columns.
fn padding(cell: &str, width: usize) -> String {
    " ".repeat(width.saturating_sub(cell.width()))
}

/// The lines of a table, without the columns that are empty. Those from `first_number` on are right-aligned.
pub fn table(headings: &[&str], rows: &[Vec<String>], first_number: usize) -> Vec<String> {
    let rows: Vec<Vec<String>> = rows.iter().map(|row| row.iter().map(|cell| printable(cell)).collect()).collect();
    let width = |(column, heading): (usize, &&str)| {
        let widest = rows.iter().map(|row| row[column].width()).max().filter(|widest| *widest > 0)?;
        Some((column, widest.max(heading.width()).min(WIDEST)))
    };
    let widths: Vec<_> = headings.iter().enumerate().filter_map(width).collect();
    let line = |cells: Vec<&str>| {
        let padded = widths.iter().map(|&(column, width)| match cells[column] {
            cell if column < first_number => format!("{cell}{}", padding(cell, width)),
            cell => padding(cell, width) + cell,
        });
        padded.collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    let heading = format!("{FAINT}{}{FAINT:#}", line(headings.to_vec()));
    [heading].into_iter().chain(rows.iter().map(|row| line(row.iter().map(String::as_str).collect()))).collect()
}

/// The lines of a summary: labels, and their values in a column beside them.
pub fn labelled(rows: &[(&str, String)]) -> Vec<String> {
    let width = rows.iter().map(|(label, _)| label.width()).max().unwrap_or(0);
    let line = |(label, value): &(&str, String)| {
        format!("  {FAINT}{label}{FAINT:#}{}  {}", padding(label, width), printable(value))
    };
    rows.iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::table;

    #[test]
    fn columns_line_up_after_wide_and_combining_characters() {
        let names = ["编码器.0", "🔥.fc", "👩‍🔬", "cafe\u{301}", "head"];
        let rows = names.map(|name| vec![name.into(), "1.5".into()]);
        assert_eq!(
            table(&["name", "norm"], &rows, 1)[1..],
            ["编码器.0   1.5", "🔥.fc      1.5", "👩‍🔬         1.5", "cafe\u{301}       1.5", "head       1.5"]
        );
    }
}
