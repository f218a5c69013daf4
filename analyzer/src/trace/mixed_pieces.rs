//! Tells apart the pieces of a resumed run that were saved together as one table, with their rows in any order.
//!
//! No column names a row's piece. But each piece counts `order` from its own start, and its steps rise with that.
//! So the rows are walked by `order`, and each goes to the piece that has got to its step.

use std::collections::BTreeMap;

use traintape_schemas::{Kind, column, name};

use super::outline::Start;
use super::table::Table;
use super::{Error, Trace, limits};
use crate::support::progress::Progress;
use crate::support::remark::Remark;

/// The piece of each row, by the row's position. A rank's pieces are numbered in the order in which they began.
pub type PieceOfEachRow = Vec<u16>;
const NO_OWNER: u16 = u16::MAX;

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Boundary {
    Start,
    End,
    None,
}

struct Key {
    order: u64,
    step: u64,
    position: usize,
    boundary: Boundary,
    time: Option<f64>,
}

struct Piece {
    start: Start,
    start_position: usize,
    /// The order and the step of its latest row, once it has begun.
    latest: Option<(u64, u64)>,
    has_ended: bool,
}

fn keys(table: Table) -> Vec<(u32, Key)> {
    let key = |(row, step, kind)| {
        let boundary = match (kind, table.name(row)) {
            (Kind::Run, name::START) => Boundary::Start,
            (Kind::Run, name::END) => Boundary::End,
            _ => Boundary::None,
        };
        let time = if boundary == Boundary::None { None } else { table.time(row) };
        (table.rank(row), Key { order: table.order(row), step, position: table.position(row) as usize, boundary, time })
    };
    table.keys().map(key).collect()
}

fn pieces_of(keys: &[Key]) -> Vec<Piece> {
    let mut pieces: Vec<Piece> = Vec::new();
    for key in keys.iter().filter(|key| key.boundary == Boundary::Start) {
        let start = Start { step: key.step, time: key.time };
        if pieces.iter().all(|piece| piece.start != start) {
            pieces.push(Piece { start, start_position: key.position, latest: None, has_ended: false });
        }
    }
    pieces.sort_by_key(|piece| piece.start.step);
    if pieces.iter().all(|piece| piece.start.time.is_some()) {
        pieces.sort_by(|left, right| left.start.time.unwrap_or(0.0).total_cmp(&right.start.time.unwrap_or(0.0)));
    }
    pieces
}

/// The piece that a row fits best. `before` is the piece of the row that is stored before it.
fn owner(key: &Key, pieces: &[Piece], before: Option<u16>) -> Option<usize> {
    match (key.boundary, key.time) {
        (Boundary::Start, time) => {
            return pieces.iter().position(|piece| piece.start == Start { step: key.step, time });
        }
        (Boundary::End, Some(time)) if pieces.iter().all(|piece| piece.start.time.is_some()) => {
            return pieces.iter().rposition(|piece| piece.start.time <= Some(time));
        }
        _ => {}
    }
    let misfit = |(at, piece): (usize, &Piece)| {
        let (order, step) = piece.latest?;
        let is_out = piece.has_ended || order == key.order || key.step + 1 < step;
        // Two pieces from one checkpoint tie on both distances, and only how the rows are stored tells them apart.
        let distances = (step.abs_diff(key.step).max(1), key.order - order);
        Some(((is_out, distances, before != Some(at as u16), step, piece.start_position), at))
    };
    pieces.iter().enumerate().filter_map(misfit).min().map(|(_, at)| at)
}

/// Fills in the owners of one rank's rows. Returns the first step, if any, at which they had to be guessed.
fn assign(mut keys: Vec<Key>, owners: &mut PieceOfEachRow) -> Option<u64> {
    let mut pieces = pieces_of(&keys);
    let descents = keys.windows(2).filter(|pair| pair[1].order < pair[0].order).count();
    let is_shuffled = 4 * descents > keys.len();
    keys.sort_unstable_by_key(|key| (key.order, key.boundary as u8, key.step, key.position));
    let are_twins = |pair: &&[Key]| pair[0].order > 0 && (pair[0].order, pair[0].step) == (pair[1].order, pair[1].step);
    let guessed_from = keys.windows(2).find(are_twins).filter(|_| is_shuffled).map(|pair| pair[0].step);
    for key in keys {
        let before = key.position.checked_sub(1).map(|position| owners[position]);
        let at = owner(&key, &pieces, before).unwrap_or(0);
        owners[key.position] = at as u16;
        if let Some(piece) = pieces.get_mut(at) {
            piece.latest = Some((key.order, key.step));
            piece.has_ended |= key.boundary == Boundary::End;
        }
    }
    guessed_from
}

/// The pieces in a table. Most tables are one.
pub fn pieces(trace: Trace, progress: &Progress, remarks: &mut Vec<Remark>) -> Result<Vec<Trace>, Error> {
    use column::*;
    let count = trace.outline.ranks.values().map(|own| own.starts.len()).max().unwrap_or(0);
    if count < 2 {
        return Ok(vec![trace]);
    }
    limits::PIECES.check(count).map_err(|problem| trace.error(problem))?;
    let mut ranks: BTreeMap<u32, Vec<Key>> = BTreeMap::new();
    let add = |keys: Vec<(u32, Key)>| {
        keys.into_iter().for_each(|(rank, key)| ranks.entry(rank).or_default().push(key));
        Ok::<_, Error>(())
    };
    trace.scan(&[RANK, STEP, ORDER, KIND, NAME, DETAIL], 0, progress, keys, add)?;
    let mut owners = vec![NO_OWNER; trace.rows as usize];
    let guessed = ranks.into_values().filter_map(|keys| assign(keys, &mut owners)).min();
    remarks.extend(guessed.map(|step| {
        Remark::plain(format!(
            "the separation of two recordings of this resumed run, from step {step} on: they started at about the \
             same step, and their rows were saved in one table and reordered, so the report may mix them; analyze the \
             original files instead"
        ))
    }));
    let outlined = |mut piece: Trace| piece.extend_outline(progress).map(|()| piece);
    trace.divided(owners, count as u16).map(outlined).collect()
}
