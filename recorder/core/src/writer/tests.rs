use std::fs;
use std::path::Path;

use bytes::Bytes;
use parquet::file::reader::SerializedFileReader;
use parquet::record::Field;
use parquet::record::reader::RowIter;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use traintape_schemas::privacy::Key;
use traintape_schemas::{Kind, Role, column, journal, name};

use super::budget::Fill;
use super::thinning::Thinning;
use super::*;

/// The `step` column of a closed trace, or of a journal's whole frames.
pub(super) fn steps_in(trace: &[u8]) -> Vec<u64> {
    let tables: Vec<_> = match frames::payloads(trace) {
        Ok(payloads) => payloads.flatten().collect(),
        Err(_) => vec![trace.into()],
    };
    let rows = tables
        .into_iter()
        .flat_map(|table| RowIter::from_file_into(Box::new(SerializedFileReader::new(Bytes::from(table)).unwrap())));
    let step = |(name, field): (String, Field)| match field {
        Field::Long(step) if name == column::STEP => Some(step as u64),
        _ => None,
    };
    rows.flat_map(|row| row.unwrap().into_columns()).filter_map(step).collect()
}

fn rows(steps: std::ops::Range<u64>) -> Vec<Row> {
    steps.map(|step| Row { step, value: Some((step as f64).sin()), ..Row::new(Kind::Scalar, name::LOSS) }).collect()
}

fn files(path: &Path, run: &str) -> Files {
    limited(path, run, 1 << 30)
}

fn limited(path: &Path, run: &str, max_size: u64) -> Files {
    let header = Header { run: run.into(), rank: 0, time: None, key: Key::random().unwrap() };
    let file = claim(path, &Turn::at(path)).unwrap().file;
    Files::create(file, path, header, Budget::new(max_size), Arc::new(Trouble::new(path))).unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(7), ..ProptestConfig::default() })]
    #[test]
    fn a_cut_journal_holds_each_write_that_ended_before_the_cut(
        sizes in prop::collection::vec(0..300u64, 1..8),
        cut in any::<prop::sample::Index>(),
    ) {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("trace.parquet");
        let (mut files, mut written, mut marks) = (files(&path, "run"), 0, Vec::new());
        for size in sizes {
            files.append(rows(written..written + size), 1);
            written += size;
            marks.push((fs::metadata(&path).unwrap().len() as usize, written));
        }
        let bytes = fs::read(&path).unwrap();
        let cut = journal::MAGIC.len() + cut.index(bytes.len() + 1 - journal::MAGIC.len());
        let kept = marks.iter().rfind(|(size, _)| *size <= cut).map_or(0, |(_, rows)| *rows);
        prop_assert_eq!(steps_in(&bytes[..cut]), Vec::from_iter(0..kept));

        files.close(Some((rows(written..written + 1).remove(0), End::default()))).unwrap();
        prop_assert_eq!(steps_in(&fs::read(&path).unwrap()), Vec::from_iter(0..=written));
    }
}

#[test]
fn a_run_whose_trace_was_deleted_leaves_the_next_runs_alone() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().canonicalize().unwrap().join("trace.parquet");
    let mut first = files(&path, "first");
    first.append(rows(0..5), 1);
    fs::remove_file(&path).unwrap();
    let mut second = files(&path, "second");
    second.append(rows(10..12), 1);
    let displaced = first.close(None).unwrap().unwrap();
    drop(first);
    assert_eq!((run_at(&path).unwrap(), run_at(&displaced).unwrap()), ("second".into(), "first".into()));
    assert_eq!(second.close(None).unwrap(), None);
    assert_eq!(steps_in(&fs::read(displaced).unwrap()), [0, 1, 2, 3, 4]);
    assert_eq!(steps_in(&fs::read(path).unwrap()), [10, 11]);
}

fn stalled_writer() -> (Writer, Receiver<Message>) {
    let (messages, received) = mpsc::channel();
    (Writer { messages, backlog: Arc::default(), trouble: Arc::new(Trouble::new("trace".as_ref())) }, received)
}

#[test]
fn a_long_write_is_warned_of_before_any_row_is_dropped() {
    let (writer, _received) = stalled_writer();
    writer.send(rows(0..2));
    assert_eq!(writer.trouble.cause(), None);
    *lock(&writer.backlog.writing_since) = Some(Instant::now() - 2 * LONGEST_WRITE);
    writer.send(rows(2..4));
    assert_eq!((writer.trouble.cause(), writer.trouble.dropped_rows()), (Some(TOO_SLOW), 0));
}

#[test]
fn rows_beyond_the_queue_are_counted_but_descriptions_are_kept() {
    let (writer, received) = stalled_writer();
    writer.backlog.rows.store(MOST_QUEUED_ROWS - 1, Relaxed);
    writer.send(rows(0..2));
    writer.send([rows(2..9), vec![Row::new(Kind::Module, "head")]].concat());
    let sizes = received.try_iter().map(|message| if let Message::Rows(rows) = message { rows.len() } else { 0 });
    assert_eq!((sizes.collect::<Vec<_>>(), writer.trouble.dropped_rows()), (vec![2, 1], 7));
}

#[test]
fn shapes_that_vary_are_thinned_with_their_tensors() {
    let step = |step| {
        let shape = Row { role: Some(Role::Output), ..Row::new(Kind::Tensor, "head") };
        [shape, Row::new(Kind::Output, "head")].map(|row| Row { step, ..row })
    };
    let (mut thinning, mut admitted) = (Thinning::new(), Vec::new());
    thinning.adapt(Fill { trace: 0.7, ..Fill::default() }, &step(1)[0]);
    (1..100).flat_map(step).for_each(|row| thinning.admit(row, &mut admitted));
    let steps = |rows: Vec<Row>| Vec::from_iter(rows.iter().filter(|row| row.kind == Kind::Tensor).map(|row| row.step));
    assert_eq!(steps(admitted), [0; 0]);
    assert_eq!(steps(thinning.release().concat()), [99]);
}

fn noise(seed: u64) -> u64 {
    crate::fingerprint::combine([seed])
}

/// A row that does not compress: of a kind that goes by `choice`, under one of so many names.
fn noisy_row(order: u64, step: u64, choice: u64, names: u64) -> Row {
    let (number, name) = (noise(order) as f64, format!("{:x}", noise(order % names)));
    let stats = traintape_schemas::Stats { l2: number, mean: 1.0 / number, numel: 64, ..Default::default() };
    let row = match choice {
        0 => Row { stats: Some(stats), ..Row::new(Kind::Grad, name) },
        1 => Row { value: Some(number), ..Row::new(Kind::Scalar, name) },
        2 => Row::new(Kind::Optimizer, name).with_detail(&[noise(order), noise(order + 1)]),
        _ => {
            let samples = Some((0..200).map(|at| noise(order << 8 | at)).collect());
            Row { stats: Some(stats), fingerprint: Some(noise(order)), samples, ..Row::new(Kind::Batch, name::INPUTS) }
        }
    };
    Row { step, order, ..row }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(7), ..ProptestConfig::default() })]
    #[test]
    fn the_files_stay_within_their_size_whatever_the_rows(
        max_size in 100_000..400_000u64,
        rows_in_a_step in prop::sample::select(vec![1, 40, 3000, u64::MAX]),
        rows_in_a_write in prop::sample::select(vec![300, 16_384]),
        names in prop::sample::select(vec![1, 50, u64::MAX]),
        kinds in prop::collection::vec(0..4u64, 1..4),
    ) {
        const ROWS: u64 = 40_000;
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("trace.parquet");
        let mut output = Output::new(limited(&path, "run", max_size), Key::random().unwrap());
        let sizes = || fs::read_dir(folder.path()).unwrap().filter_map(|entry| Some(entry.ok()?.metadata().ok()?.len()));
        for first in (0..ROWS).step_by(rows_in_a_write) {
            let row = |order| noisy_row(order, order / rows_in_a_step, kinds[order as usize % kinds.len()], names);
            output.write((first..first + rows_in_a_write as u64).map(row).collect());
            if first == 9000 {
                output.notice_harm();
            }
            prop_assert!(sizes().sum::<u64>() <= max_size);
        }
        // A second name keeps the journal, as it is just before the final file replaces it.
        let end = Row { step: ROWS * 2, ..Row::new(Kind::Run, name::END) };
        fs::hard_link(&path, folder.path().join("journal")).unwrap();
        output.close(Some((end, End::default()))).unwrap();
        prop_assert!(sizes().sum::<u64>() <= max_size, "{:?}", Vec::from_iter(sizes()));
        prop_assert_eq!(steps_in(&fs::read(&path).unwrap()).pop(), Some(ROWS * 2));
    }
}
