//! How numbers and names read in a sentence.

use std::fmt::{self, Display, Formatter};

/// A measured number, to three significant digits.
#[derive(Clone, Copy)]
pub struct Num(pub f64);

impl Display for Num {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let trimmed = |digits: &str| {
            if digits.contains('.') {
                digits.trim_end_matches('0').trim_end_matches('.').to_owned()
            } else {
                digits.to_owned()
            }
        };
        let size = self.0.abs();
        let text = if size == 0.0 {
            "0".to_owned()
        } else if size.is_infinite() {
            if self.0 > 0.0 { "Inf" } else { "-Inf" }.to_owned()
        } else if (1e-3..1e5).contains(&size) {
            trimmed(&format!("{:.*}", (2.0 - size.log10().floor()).max(0.0) as usize, self.0))
        } else {
            let text = format!("{:.2e}", self.0);
            text.split_once('e').map_or(text.clone(), |(digits, exponent)| format!("{}e{exponent}", trimmed(digits)))
        };
        out.pad(&text)
    }
}

/// A whole number with its thousands marked.
#[derive(Clone, Copy)]
pub struct Count(pub u64);

impl Display for Count {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        match self.0 {
            small @ ..1000 => write!(out, "{small}"),
            large => write!(out, "{},{:03}", Self(large / 1000), large % 1000),
        }
    }
}

/// A fraction, shown as a percentage.
#[derive(Clone, Copy)]
pub struct Percent(pub f64);

impl Display for Percent {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let percent = self.0 * 100.0;
        if percent.abs() >= 10.0 && percent.abs() < 99.0 {
            write!(out, "{percent:.0}%")
        } else {
            write!(out, "{}%", Num(percent))
        }
    }
}

/// A file's size, with the decimal prefixes that GitHub's limit has.
#[derive(Clone, Copy)]
pub struct Bytes(pub u64);

impl Display for Bytes {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        match [(1e9, "GB"), (1e6, "MB"), (1e3, "kB")].into_iter().find(|(unit, _)| self.0 as f64 >= *unit) {
            Some((unit, name)) => write!(out, "{} {name}", Num(self.0 as f64 / unit)),
            None => out.write_str(&counted(self.0 as usize, "byte")),
        }
    }
}

/// Two numbers, with as many digits as it takes to see how they differ.
pub fn told_apart(numbers: [f64; 2]) -> [String; 2] {
    let size = numbers[0].abs().max(numbers[1].abs());
    let digits = (size.log10().floor() - (numbers[0] - numbers[1]).abs().log10().floor()) + 1.0;
    numbers.map(|number| match digits {
        3.0..=17.0 if (1e-3..1e5).contains(&size) => {
            format!("{number:.*}", (digits - size.log10().floor()).max(0.0) as usize)
        }
        3.0..=17.0 => format!("{number:.*e}", digits as usize),
        _ => Num(number).to_string(),
    })
}

/// A tensor's shape, as in `[32, 64]`.
pub fn shape(sizes: &[usize]) -> String {
    format!("{sizes:?}")
}

/// "step 3" or "steps 3 to 9".
pub fn span(first: u64, last: u64) -> String {
    if first == last { format!("step {first}") } else { format!("steps {first} to {last}") }
}

/// Several stretches of steps, each by its first and its last.
pub fn spans(stretches: &[(u64, u64)]) -> String {
    listed(stretches.iter().map(|&(first, last)| span(first, last)))
}

/// "1 step" or "2 steps".
pub fn counted(count: usize, noun: &str) -> String {
    let ending = match count {
        1 => "",
        _ if noun.ends_with("ch") || noun.ends_with("sh") || noun.ends_with('s') => "es",
        _ => "s",
    };
    format!("{} {noun}{ending}", Count(count as u64))
}

/// "3 of 10 steps".
pub fn some_of(some: usize, all: usize, noun: &str) -> String {
    format!("{} of {}", Count(some as u64), counted(all, noun))
}

/// A fingerprint as the trace stores it.
pub fn hex(fingerprint: u64) -> String {
    format!("{:016x}", fingerprint.swap_bytes())
}

/// A module's name in a sentence. The root's is empty in the trace, and a bare position would read as a number.
pub fn module(name: &str) -> String {
    match name {
        "" => "the model".into(),
        _ if name.chars().all(|letter| letter.is_ascii_digit() || letter == '.') => format!("layer {name}"),
        _ => name.into(),
    }
}

/// A name in a table or beside an axis.
pub fn label(name: &str) -> &str {
    if name.is_empty() { "(model)" } else { name }
}

/// "a", "a and b", "a, b and c", or "a, b, c and 4 more".
pub fn listed<T: AsRef<str>>(names: impl IntoIterator<Item = T>) -> String {
    const MOST: usize = 3;
    let mut names: Vec<String> = names
        .into_iter()
        .map(|name| if name.as_ref().is_empty() { module("") } else { name.as_ref().into() })
        .collect();
    if names.len() > MOST + 1 {
        let more = names.drain(MOST..).count();
        names.push(format!("{} more", Count(more as u64)));
    }
    match names.split_last() {
        Some((last, [])) => last.clone(),
        Some((last, others)) => format!("{} and {last}", others.join(", ")),
        None => "nothing".into(),
    }
}

/// Text from a stranger's trace, with anything that a terminal would act on spelled out.
pub fn printable(text: &str) -> String {
    // Besides the controls: Unicode's own line breaks, and the marks that reorder text.
    let is_active = |letter: char| {
        letter.is_control()
            || matches!(letter, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    text.chars()
        .map(|letter| if is_active(letter) { letter.escape_default().to_string() } else { letter.to_string() })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_read_well_at_every_size() {
        let shown = [0.0, 2.304, -0.012345, 100.0, 12345.6, 1e-7, 3.16e30, f64::NAN, f64::NEG_INFINITY]
            .map(|number| Num(number).to_string());
        assert_eq!(shown, ["0", "2.3", "-0.0123", "100", "12346", "1e-7", "3.16e30", "NaN", "-Inf"]);
        assert_eq!(Count(98_304_005).to_string(), "98,304,005");
    }

    #[test]
    fn near_numbers_get_the_digits_that_tell_them_apart() {
        assert_eq!(told_apart([2.5, 1.0]), ["2.5", "1"]);
        assert_eq!(told_apart([2.402_585, 2.402_611]), ["2.402585", "2.402611"]);
        assert_eq!(told_apart([1.000_2e-9, 1e-9]), ["1.00020e-9", "1.00000e-9"]);
        assert_eq!(told_apart([0.0, f64::NAN]), ["0", "NaN"]);
    }

    #[test]
    fn long_lists_are_cut() {
        assert_eq!(listed(["a", ""]), "a and the model");
        assert_eq!(listed(["a", "b", "c", "d", "e"]), "a, b, c and 2 more");
    }

    #[test]
    fn terminal_escapes_are_spelled_out() {
        assert_eq!(printable("a\u{1b}[2J\nb"), "a\\u{1b}[2J\\nb");
    }
}
