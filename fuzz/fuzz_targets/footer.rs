//! The check of a Parquet footer ends, whatever the footer claims.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    traintape_fuzz::thrift::check_footer(bytes).ok();
});
