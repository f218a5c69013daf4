//! Checks the shape of a Parquet footer, which is Thrift's compact encoding, before polars sees it.
//!
//! polars allocates for whatever length a list claims, and recurses once for each column. It also refuses a
//! logical type that it does not know, though readers should fall back on the physical type.

use super::{Problem, limits};

const DEEPEST: u8 = 16;
/// The footer's field that lists the columns, after their root.
const SCHEMA: i64 = 2;
/// A column's field that holds its logical type, which is a union.
const LOGICAL_TYPE: i64 = 10;
/// The last member of that union that polars knows, and the one below it that was never given a meaning.
const LAST_KNOWN_TYPE: u8 = 15;
const RESERVED_TYPE: u8 = 9;

const STOP: u8 = 0;
const TRUE: u8 = 1;
const FALSE: u8 = 2;
const BYTE: u8 = 3;
const I16: u8 = 4;
const I64: u8 = 6;
const DOUBLE: u8 = 7;
const BINARY: u8 = 8;
const LIST: u8 = 9;
const STRUCT: u8 = 12;

struct Walk<'a> {
    rest: &'a [u8],
    columns: u64,
    is_in_schema: bool,
    /// The fields with unknown logical types, each by the bytes from its header to the footer's end.
    unknown_types: Vec<usize>,
}

impl Walk<'_> {
    fn byte(&mut self) -> Option<u8> {
        self.rest.split_off_first().copied()
    }

    fn number(&mut self) -> Option<u64> {
        let length = self.rest.iter().take(10).position(|byte| *byte < 0x80)? + 1;
        let bytes = self.rest.split_off(..length)?;
        Some(bytes.iter().rev().fold(0, |number, byte| number << 7 | u64::from(byte & 0x7f)))
    }

    fn skip(&mut self, count: u64) -> Option<()> {
        self.rest.split_off(..usize::try_from(count).ok()?).map(drop)
    }

    /// Returns its length. Each element takes at least a byte, so a false length ends at once.
    fn list(&mut self, depth: u8) -> Option<u64> {
        let header = self.byte()?;
        let length = if header >> 4 == 15 { self.number()? } else { u64::from(header >> 4) };
        (0..length).try_for_each(|_| self.value(header & 15, depth + 1)).map(|()| length)
    }

    fn fields(&mut self, depth: u8) -> Option<()> {
        let mut id = 0i64;
        loop {
            let (bytes_left, header) = (self.rest.len(), self.byte()?);
            if header == STOP {
                return Some(());
            }
            id = match header >> 4 {
                0 => self.number().map(|zigzag| (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))?,
                delta => id.checked_add(delta.into())?,
            };
            match header & 15 {
                TRUE | FALSE => {}
                LIST if (depth, id) == (0, SCHEMA) => {
                    self.is_in_schema = true;
                    self.columns = self.columns.max(self.list(1)?.saturating_sub(1));
                    self.is_in_schema = false;
                }
                STRUCT if self.is_in_schema && (depth, id) == (2, LOGICAL_TYPE) => {
                    // A member above 15 does not fit in its header, and leaves 0 there.
                    let member = self.rest.first()? >> 4;
                    if !(1..=LAST_KNOWN_TYPE).contains(&member) || member == RESERVED_TYPE {
                        self.unknown_types.push(bytes_left);
                    }
                    self.value(STRUCT, depth + 1)?;
                }
                kind => self.value(kind, depth + 1)?,
            }
        }
    }

    fn value(&mut self, kind: u8, depth: u8) -> Option<()> {
        match kind {
            _ if depth > DEEPEST => None,
            TRUE | FALSE | BYTE => self.skip(1),
            I16..=I64 => self.number().map(drop),
            DOUBLE => self.skip(8),
            BINARY => self.number().and_then(|length| self.skip(length)),
            LIST => self.list(depth).map(drop),
            STRUCT => self.fields(depth),
            _ => None,
        }
    }
}

/// Returns the footer with each unknown logical type moved to the next field's number, which polars skips.
pub fn check_footer(footer: &[u8]) -> Result<Vec<u8>, Problem> {
    let mut walk = Walk { rest: footer, columns: 0, is_in_schema: false, unknown_types: Vec::new() };
    walk.fields(0).ok_or_else(|| Problem::damaged("its footer is malformed"))?;
    limits::COLUMNS.check(walk.columns)?;
    let mut readable = footer.to_vec();
    for header in walk.unknown_types.into_iter().map(|bytes_left| footer.len() - bytes_left) {
        // The number is a difference in the header's upper half, or else follows it, doubled.
        let (at, one) = if footer[header] >> 4 == 0 { (header + 1, 2) } else { (header, 1 << 4) };
        readable[at] = readable[at].wrapping_add(one);
    }
    Ok(readable)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_must_have_the_elements_that_it_claims() {
        assert!(check_footer(&[0x29, 0x2c, STOP, STOP, STOP]).is_ok());
        assert!(matches!(check_footer(&[0x29, 0xfc, 0xff, 0xff, 0xff, 0xff, 0x07, STOP]), Err(Problem::Damaged(_))));
    }

    #[test]
    fn endless_nesting_is_malformed() {
        assert!(matches!(check_footer(&[0x1c; 1 << 20]), Err(Problem::Damaged(_))));
    }
}
