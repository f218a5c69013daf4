//! Any bytes get a verdict, and no change to a sealed file's body or footer goes unnoticed.

#![no_main]

use std::io::{Cursor, Write};

use traintape_schemas::seal::{self, Sealer, Verdict};

fn verdict(bytes: &[u8]) -> Option<Verdict> {
    let mut file = Cursor::new(bytes);
    let footer = seal::footer_range(&mut file).unwrap()?;
    Some(seal::verify(&mut file, footer).unwrap())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    verdict(bytes);

    let mut sealer = Sealer::new(Cursor::new(Vec::new()));
    sealer.write_all(bytes).unwrap();
    if sealer.seal().is_err() {
        return;
    }
    let (mut sealed, whole) = (sealer.get_ref().get_ref().clone(), Some(Verdict::Checked(Vec::new())));
    assert_eq!(verdict(&sealed), whole);
    let at = usize::from(u16::from_le_bytes([bytes[0], bytes[1]])) % sealed.len();
    let footer = seal::footer_range(&mut Cursor::new(&sealed)).unwrap().unwrap().start as usize;
    sealed[at] ^= bytes[2].max(1);
    assert!(verdict(&sealed) != whole || (footer - seal::MAGIC.len()..footer).contains(&at));
});
