//! Links libtorch as a whole, as any program that depends on traintape should.

fn main() {
    if let Ok(argument) = std::env::var("DEP_TRAINTAPE_LINK_ARG") {
        println!("cargo::rustc-link-arg={argument}");
    }
    println!("cargo::rerun-if-changed=build.rs");
}
