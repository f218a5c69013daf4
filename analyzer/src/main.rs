//! The `analyze` command.

use traintape_analyzer::{cli, guard};

#[global_allocator]
static ALLOCATOR: guard::CappedAllocator = guard::CappedAllocator;

fn main() -> std::process::ExitCode {
    guard::run(cli::main)
}
