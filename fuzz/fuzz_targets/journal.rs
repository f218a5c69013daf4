//! Any bytes are accounted for as frames or as damage, and hide no sound frame that follows them.

#![no_main]

use traintape_schemas::journal::{self, Error, Frames};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut frames = Frames::new(bytes);
    let mut offset = 0;
    while frames.next().is_some() {
        assert!(frames.offset() > offset);
        offset = frames.offset();
    }
    assert_eq!(offset, bytes.len() as u64);

    let mut followed = bytes.to_vec();
    journal::write_frame(&mut followed, bytes).unwrap();
    let items: Vec<_> = Frames::new(&followed[..]).collect();
    // Only a header that passes its check can claim the bytes after it.
    let is_claimed = items.iter().any(|item| matches!(item, Err(Error::CutOff | Error::DamagedPayload)));
    assert!(is_claimed || matches!(items.last(), Some(Ok(payload)) if payload == bytes));
});
