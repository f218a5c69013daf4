//! The limits hold for a whole process and end it, so each test runs again in a process of its own.

use std::alloc::{GlobalAlloc, Layout};
use std::process::Command;
use std::time::Duration;

use super::*;

const IS_CHILD: &str = "TRAINTAPE_GUARD_TEST";
const SURVIVED: &str = "survived so far";
const MIB: u64 = 1 << 20;

/// Runs `harmless` and then `excessive` in a child process. Returns the line with which the guard ended that.
fn refusal(harmless: impl FnOnce(), excessive: impl FnOnce()) -> String {
    if std::env::var_os(IS_CHILD).is_some() {
        system::prepare();
        harmless();
        eprintln!("{SURVIVED}");
        excessive();
        std::process::exit(0);
    }
    let test = std::thread::current().name().unwrap().to_owned();
    let mut child = Command::new(std::env::current_exe().unwrap());
    let child = child.args(["--exact", &test, "--nocapture"]).env(IS_CHILD, "1").output().unwrap();
    let said = String::from_utf8(child.stderr).unwrap();
    let [SURVIVED, line] = said.lines().collect::<Vec<_>>()[..] else { panic!("the child said: {said}") };
    assert_eq!(child.status.code(), Some(COULD_NOT.into()));
    line.into()
}

/// Takes memory that is never freed, as a viewer keeps what it has loaded.
fn keep(mebibytes: u64) {
    // SAFETY: the size is not zero.
    let block = unsafe { CappedAllocator.alloc(Layout::array::<u8>((mebibytes * MIB) as usize).unwrap()) };
    assert!(!block.is_null());
}

#[test]
fn memory_is_limited_for_each_analysis_and_its_own_files() {
    let analysis = || Analysis::begin(Allowance { bytes: 10 * MIB, ..OF_AN_ANALYSIS });
    let harmless = || {
        for _ in 0..3 {
            let _under_way = analysis();
            keep(9);
        }
        keep(100);
        let _under_way = analysis();
        allow_for(MIB);
        // One that overlaps with it takes nothing from it by ending.
        drop(analysis());
        keep(9 + MEMORY_FOR_A_BYTE);
    };
    let excessive = || {
        let _under_way = analysis();
        keep(11);
    };
    assert!(refusal(harmless, excessive).contains("needs more memory"));
}

/// Uses processor time until the process has had so much in all.
fn work_until(seconds: f64) {
    while system::processor_time() < Duration::from_secs_f64(seconds) {}
}

#[test]
fn processor_time_is_limited_for_each_analysis_and_not_between_them() {
    let analysis = |seconds| Analysis::begin(Allowance { seconds, ..OF_AN_ANALYSIS });
    let harmless = || {
        // The system counts whole seconds, so this one may last until the process has used one.
        drop(analysis(0));
        work_until(1.2);
        let _under_way = analysis(1);
        work_until(2.2);
    };
    let excessive = || {
        let _under_way = analysis(0);
        work_until(20.0);
    };
    assert!(refusal(harmless, excessive).contains("needs more processor time"));
}
