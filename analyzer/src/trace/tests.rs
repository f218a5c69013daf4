//! Small traces, cut at every length and with every byte changed.

use std::io::{Cursor, Write};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use traintape_schemas::{Kind, Row, Stats, journal, name};
use zip::write::SimpleFileOptions;

use super::parts::{Lost, Parts};
use super::source::Location;
use super::test_files::{closed, journal};
use super::*;

fn rows(steps: std::ops::Range<u64>) -> Vec<Row> {
    let row = |step: u64| {
        let size = 1.0 + step as f64;
        let stats = Stats {
            l2: size,
            mean: 0.5,
            std: 0.25,
            min: -size,
            max: size,
            mean_abs: 0.5,
            numel: 9,
            ..Stats::default()
        };
        Row { step, order: step, stats: Some(stats), ..Row::new(Kind::Update, "weight") }
    };
    steps.map(row).collect()
}

fn zipped(trace: &[u8]) -> Vec<u8> {
    let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
    zip.start_file("trace.parquet", SimpleFileOptions::default()).unwrap();
    zip.write_all(trace).unwrap();
    zip.finish().unwrap().into_inner()
}

fn read(bytes: &[u8]) -> Result<(Vec<Row>, Lost), Error> {
    let path = std::path::Path::new("trace.parquet");
    let store = store::Store::new(Cursor::new(bytes.to_vec())).unwrap();
    let trace = reader::traces_in(Location { path: path.into(), given: path, zip: None }, store, None, None)
        .map_err(|problem| Error::new(path, problem))?
        .remove(0)?;
    let mut rows = Vec::new();
    let keep = |_: &str, _, row| {
        rows.push(row);
        Ok::<_, Error>(())
    };
    let lost = trace.rows(|_, _| true, keep)?;
    Ok((rows, lost))
}

fn local(lost: &Lost) -> Vec<String> {
    lost.remarks.iter().map(ToString::to_string).collect()
}

fn flipped(bytes: &[u8], at: usize) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    bytes[at] ^= 1 << (at % 8);
    bytes
}

#[test]
fn a_closed_trace_or_a_zip_that_is_cut_at_any_length_is_refused() {
    let trace = closed(&rows(0..5));
    for bytes in [zipped(&trace), trace] {
        assert_eq!(read(&bytes).unwrap().0, rows(0..5));
        for length in 2..bytes.len() {
            assert!(read(&bytes[..length]).unwrap_err().to_string().contains("cut off"), "at {length}");
        }
    }
}

#[test]
fn no_changed_byte_of_a_closed_trace_or_a_zip_changes_a_value() {
    let trace = closed(&rows(0..5));
    for bytes in [zipped(&trace), trace] {
        for at in 0..bytes.len() {
            if let Ok((found, _)) = read(&flipped(&bytes, at)) {
                assert_eq!(found, rows(0..5), "at {at}");
            }
        }
    }
}

/// The rows in a journal's sound frames, and its bytes that are cut off and damaged.
fn counts(journal: &[u8]) -> (u64, usize, usize) {
    let parts = Parts::of_journal(store::Store::new(Cursor::new(journal.to_vec())).unwrap(), None).unwrap();
    (parts.rows, parts.lost.cut_bytes as usize, parts.lost.damaged_bytes as usize)
}

#[test]
fn a_journal_that_is_cut_at_any_length_gives_its_whole_frames() {
    let (bytes, ends) = journal(&[rows(0..1), rows(1..2)]);
    let ends = [journal::MAGIC.len(), ends[0], ends[1]];
    for length in ends[0]..=bytes.len() {
        let whole = ends.partition_point(|end| *end <= length) - 1;
        assert_eq!(counts(&bytes[..length]), (whole as u64, length - ends[whole], 0), "at {length}");
    }
    assert!((0..ends[1]).all(|length| read(&bytes[..length]).is_err()));
}

#[test]
fn a_changed_byte_of_a_journal_costs_its_frame_and_is_told() {
    let (bytes, ends) = journal(&[rows(0..1), rows(1..3)]);
    let first = ends[0] - journal::MAGIC.len();
    for at in journal::MAGIC.len()..ends[0] {
        assert_eq!(counts(&flipped(&bytes, at)), (2, 0, first), "at {at}");
    }
    let (found, lost) = read(&flipped(&bytes, ends[0])).unwrap();
    let remark = format!(
        "{} bytes of trace.parquet, which are damaged",
        crate::support::words::Count((ends[1] - ends[0]) as u64)
    );
    assert_eq!((found, local(&lost)), (rows(0..1), vec![remark]));
}

#[test]
fn damage_to_a_closed_trace_costs_its_row_group_and_is_told() {
    const GROUP: u64 = 1 << 17;
    let all = rows(0..GROUP + 3);
    let (found, lost) = read(&flipped(&closed(&all), 5000)).unwrap();
    assert_eq!((&found[..], lost.damaged_rows), (&all[GROUP as usize..], GROUP));
    assert_eq!(local(&lost), ["131,072 of the 131,075 rows of trace.parquet, which are damaged"]);
}

#[test]
fn a_seal_that_was_wiped_out_is_missed() {
    let mut bytes = closed(&rows(0..5));
    let footer = traintape_schemas::seal::footer_range(&mut Cursor::new(&bytes)).unwrap().unwrap().start as usize;
    bytes[footer - 40..footer].fill(0);
    assert!(read(&bytes).unwrap().1.remarks[0].local.starts_with("the checksums of trace.parquet"));
}

#[test]
fn a_row_keeps_its_nulls_and_its_fingerprints() {
    let batch = Row {
        pass: Some(0),
        index: Some(1),
        fingerprint: Some(u64::MAX),
        samples: Some([1, u64::MAX].into()),
        ..Row::new(Kind::Batch, name::INPUTS)
    };
    let written =
        [batch, Row::new(Kind::Grad, "missing"), Row { value: Some(0.1), ..Row::new(Kind::Scalar, name::LR) }];
    assert_eq!(read(&closed(&written)).unwrap().0, written);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]
    #[test]
    fn any_journal_that_is_cut_gives_rows_that_can_be_written_again(
        sizes in prop::collection::vec(1..200u64, 1..6),
        cut in any::<prop::sample::Index>(),
    ) {
        let starts: Vec<u64> = (0..=sizes.len()).map(|count| sizes[..count].iter().sum()).collect();
        let (bytes, ends) = journal(&starts.windows(2).map(|pair| rows(pair[0]..pair[1])).collect::<Vec<_>>());
        let length = ends[0] + cut.index(bytes.len() + 1 - ends[0]);
        let recovered = closed(&read(&bytes[..length]).unwrap().0);
        prop_assert_eq!(read(&recovered).unwrap().0, rows(0..starts[ends.partition_point(|end| *end <= length)]));
    }
}
