//! Compiles the few lines of C++ that tch lacks, and links libtorch as a whole.

use std::env;
use std::path::Path;

const SHIM: &str = "src/libtorch/shim.cpp";

fn compile_shim(libraries: &str) {
    let root = env::var_os("LIBTORCH_INCLUDE").map_or_else(|| Path::new(libraries).join(".."), Into::into);
    let mut build = cc::Build::new();
    build.cpp(true).std("c++20").warnings(false).include(root.join("include")).file(SHIM).compile("traintape_shim");
}

/// Left alone, the linker keeps `libtorch_cpu` only, and a program trains on the CPU of a CUDA
/// machine without a word. Link arguments do not pass to dependents, so their build scripts get
/// this one as `DEP_TRAINTAPE_LINK_ARG`.
fn link_whole(libraries: &str) {
    let argument = format!("-Wl,-rpath,{libraries},--no-as-needed,-ltorch");
    println!("cargo::rustc-link-arg={argument}");
    println!("cargo::metadata=link_arg={argument}");
}

fn main() {
    println!("cargo::rerun-if-changed={SHIM}");
    println!("cargo::rerun-if-env-changed=LIBTORCH_INCLUDE");
    // There is no libtorch where only the docs are built.
    let Ok(libraries) = env::var("DEP_TCH_LIBTORCH_LIB") else { return };
    compile_shim(&libraries);
    if env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        link_whole(&libraries);
    }
}
