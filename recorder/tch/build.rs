//! Links libtorch as a whole, and says where it is.
//!
//! Left alone, the linker keeps `libtorch_cpu` only, and a program trains on the CPU of a CUDA
//! machine without a word. Link arguments do not pass to dependents, so their build scripts get
//! this one as `DEP_TRAINTAPE_LINK_ARG`.

fn main() {
    let is_linux = std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux");
    if let (true, Ok(libtorch)) = (is_linux, std::env::var("DEP_TCH_LIBTORCH_LIB")) {
        let argument = format!("-Wl,-rpath,{libtorch},--no-as-needed,-ltorch");
        println!("cargo::rustc-link-arg={argument}");
        println!("cargo::metadata=link_arg={argument}");
    }
    println!("cargo::rerun-if-changed=build.rs");
}
