//! Links libtorch as a whole, and says where it is.
//!
//! Left alone, the linker keeps `libtorch_cpu` only, and a program trains on the CPU of a CUDA
//! machine without a word. Link arguments do not pass to dependents, so each binary's package
//! needs a script like this one.

fn main() {
    let is_linux = std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux");
    if let (true, Ok(libtorch)) = (is_linux, std::env::var("DEP_TCH_LIBTORCH_LIB")) {
        println!("cargo::rustc-link-arg=-Wl,-rpath,{libtorch}");
        println!("cargo::rustc-link-arg=-Wl,--no-as-needed");
        println!("cargo::rustc-link-arg=-ltorch");
    }
    println!("cargo::rerun-if-changed=build.rs");
}
