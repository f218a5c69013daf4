use super::*;
use crate::{Kind, Phase, Row, Stats, name, signals};

fn key() -> Key {
    Key::try_from("000102030405060708090a0b0c0d0e0f".to_owned()).unwrap()
}

fn tensor(kind: Kind, name: &str, pass: u64, numel: u64, max: f64) -> Row {
    let stats = Stats { l2: 12.345, mean: 1.2345, std: 0.98765, min: -max, max, numel, ..Stats::default() };
    let row = Row { step: pass, pass: Some(pass), phase: Some(Phase::Train), ..Row::new(kind, name) };
    Row { call: Some(0), index: Some(0), stats: Some(stats), ..row }
}

fn batch(part: &str, pass: u64, samples: u64, numel: u64, fingerprint: u64) -> Row {
    let row = tensor(Kind::Batch, part, pass, numel, 7.654);
    Row { value: Some(samples as f64), fingerprint: Some(fingerprint), samples: Some([1].into()), ..row }
}

fn redacted(audience: Audience, mut rows: Vec<Row>) -> Vec<Row> {
    let mut redactor = Redactor::new(key(), audience);
    rows.iter().for_each(|row| redactor.survey(row));
    rows.iter_mut().for_each(|row| _ = redactor.redact(row));
    rows
}

#[test]
fn the_keyed_hash_is_siphash() {
    // The reference implementation's vector for the bytes 0 to 7.
    assert_eq!(key().hash(&[0x0706_0504_0302_0100]), 0x93F5_F579_9A93_2462);
}

#[test]
fn two_digits_are_significant_ones() {
    let rounded = [87654.0, -0.012345, 0.0, 9.96, f64::MAX].map(two_digits);
    assert_eq!(rounded, [88000.0, -0.012, 0.0, 10.0, f64::MAX]);
}

#[test]
fn a_batchs_precision_goes_by_its_samples_and_elements() {
    use Precision::*;
    for (samples, numel, in_trace, in_post) in [
        (7, 15, Withheld, Withheld),
        (7, 16, Rounded, Rounded),
        (8, 8, RoundedExtremes, RoundedExtremes),
        (8, 16, Exact, RoundedExtremes),
    ] {
        for (audience, precision) in [(Audience::Trace, in_trace), (Audience::Post, in_post)] {
            let row = redacted(audience, vec![batch(name::INPUTS, 0, samples, numel, 5)]).remove(0);
            assert_eq!((row.precision, row.samples, row.value), (precision, None, Some(samples as f64)));
            assert_ne!(row.fingerprint, Some(5));
        }
    }
}

#[test]
fn only_what_has_been_through_weights_is_exact_in_a_small_batch() {
    let rows = vec![
        Row::new(Kind::InitialWeight, "frozen.weight"),
        batch(name::INPUTS, 0, 1, 64, 5),
        tensor(Kind::Input, "flatten", 0, 64, 1.1),
        tensor(Kind::Output, "flatten", 0, 64, 1.1),
        tensor(Kind::Output, "frozen", 0, 32, 2.2),
        tensor(Kind::Input, "relu", 0, 32, 2.2),
        tensor(Kind::Output, "relu", 0, 32, 3.3),
        tensor(Kind::Input, "side", 0, 20, 4.4),
        tensor(Kind::Input, "head", 0, 52, 5.5),
        tensor(Kind::GradInput, "head", 0, 52, 6.6),
    ];
    let rounded = redacted(Audience::Trace, rows).into_iter().filter(|row| row.precision != Precision::Exact);
    assert_eq!(Vec::from_iter(rounded.map(|row| row.name.to_string())), ["inputs", "flatten", "flatten", "side"]);
}

#[test]
fn a_loop_over_a_large_batchs_samples_shows_none_of_them() {
    let rows = vec![
        batch(name::INPUTS, 0, 32, 640, 5),
        tensor(Kind::Input, "net", 0, 20, 1.1),
        tensor(Kind::Input, "side", 0, 3, 2.2),
    ];
    let precisions = redacted(Audience::Trace, rows).into_iter().map(|row| row.precision);
    assert_eq!(Vec::from_iter(precisions), [Precision::Exact, Precision::Rounded, Precision::Withheld]);
}

#[test]
fn an_input_whose_batch_is_not_known_yet_is_rounded() {
    assert_eq!(
        redacted(Audience::Trace, vec![tensor(Kind::Input, "embed", 0, 512, 9.0)])[0].precision,
        Precision::Rounded
    );
}

#[test]
fn a_single_token_has_one_fingerprint_only_while_it_repeats() {
    let rows = (0..).zip([5, 5, 6, 5]).map(|(pass, token)| batch(name::INPUTS, pass, 1, 1, token)).collect();
    let seen = Vec::from_iter(redacted(Audience::Trace, rows).into_iter().map(|row| row.fingerprint));
    assert!(seen[0] == seen[1] && seen[1] != seen[2] && seen[3] != seen[0]);
}

#[test]
fn a_label_has_one_fingerprint_only_with_one_input() {
    let pass = |(pass, image)| [batch(name::INPUTS, pass, 1, 64, image), batch(name::TARGETS, pass, 1, 1, 1)];
    let rows = redacted(Audience::Trace, (0..).zip([5, 6, 5]).flat_map(pass).collect());
    assert!(rows[1].fingerprint != rows[3].fingerprint && rows[1].fingerprint == rows[5].fingerprint);
}

#[test]
fn a_signal_is_shared_as_it_is_declared() {
    let signal =
        |name: &str| Row { value: Some(12.345), fingerprint: Some(5), ..tensor(Kind::Signal, name, 0, 1, 9.0) };
    for (samples, entropy) in [(32, Some(12.345)), (4, None)] {
        for audience in [Audience::Trace, Audience::Post] {
            let names = [signals::BROADCAST.name, signals::TARGET_ENTROPY.name, "undeclared/layer"];
            let rows = [batch(name::INPUTS, 0, samples, 640, 5)].into_iter().chain(names.map(signal)).collect();
            let rows = redacted(audience, rows);
            assert_eq!(Vec::from_iter(rows[1..].iter().map(|row| row.value)), [Some(12.345), entropy, None]);
            assert!(rows[3].fingerprint.is_none() && rows[3].stats.is_some_and(|stats| stats.max.is_nan()));
        }
    }
}
