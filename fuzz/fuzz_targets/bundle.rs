//! Any zip is refused, or gives entries that can be read to their end.

#![no_main]

use std::io::Cursor;

use traintape_fuzz::bundle;
use traintape_fuzz::store::Store;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let entries = bundle::traces(&Store::new(Cursor::new(bytes.to_vec())).unwrap()).unwrap_or_default();
    for contents in entries.into_iter().filter_map(|entry| entry.contents.ok()) {
        contents.bytes(0..contents.size()).unwrap();
    }
});
