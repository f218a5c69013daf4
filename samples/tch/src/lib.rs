//! What the samples share. Their data is the handwritten digits that scikit-learn ships: 1,797 images
//! of 8 by 8 pixels, by E. Alpaydin and C. Kaynak (UCI Machine Learning Repository).

mod layers;

use std::fs::File;
use std::io::read_to_string;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use flate2::read::GzDecoder;
use tch::{Device, Kind, Tensor};
use traintape::Recorder;

pub use layers::{linear, transformer_block};

const PIXELS: i64 = 64;

fn digits_file() -> Result<PathBuf> {
    let script = "import importlib.util as u; print(u.find_spec('sklearn').submodule_search_locations[0])";
    let found = Command::new("python3").args(["-c", script]).output().context("cannot run python3")?;
    ensure!(
        found.status.success(),
        "python3 has no scikit-learn, which holds the data; run `pip install scikit-learn`"
    );
    Ok(PathBuf::from(String::from_utf8(found.stdout)?.trim()).join("datasets/data/digits.csv.gz"))
}

/// Images (N, 64) within 0..1, and labels (N).
pub fn digits(device: Device) -> Result<(Tensor, Tensor)> {
    let text = read_to_string(GzDecoder::new(File::open(digits_file()?)?))?;
    let numbers: Vec<f32> =
        text.trim().split([',', '\n']).map(|number| number.trim().parse()).collect::<Result<_, _>>()?;
    let table = Tensor::from_slice(&numbers).view([-1, PIXELS + 1]).to(device);
    Ok((table.narrow(1, 0, PIXELS) / 16.0, table.select(1, PIXELS).to_kind(Kind::Int64)))
}

/// Endless batches of indices below `samples`, shuffled anew in each epoch.
pub fn shuffled_batches(samples: i64, size: i64, device: Device) -> impl Iterator<Item = Tensor> {
    std::iter::repeat_with(move || Tensor::randperm(samples, (Kind::Int64, device)).split(size, 0)).flatten()
}

/// A hash of all the variables' bits, by which two runs can be compared.
pub fn weights_hash(store: &tch::nn::VarStore) -> Result<u64> {
    use std::hash::{Hash, Hasher};
    let mut hasher = std::hash::DefaultHasher::new();
    for (_, tensor) in store.variables().into_iter().collect::<std::collections::BTreeMap<_, _>>() {
        Vec::<i32>::try_from(tensor.detach().flatten(0, -1).view_dtype(Kind::Int))?.hash(&mut hasher);
    }
    Ok(hasher.finish())
}

/// The options that all samples share.
#[derive(clap::Parser)]
pub struct Recording {
    /// The steps to train for.
    #[arg(long, default_value_t = 300)]
    pub steps: usize,
    /// The seed of the weights and of the order of samples.
    #[arg(long, default_value_t = 0)]
    pub seed: i64,
    /// Where to write the trace.
    #[arg(short, long, default_value = "trace.parquet")]
    output: PathBuf,
    /// Train without recording.
    #[arg(long, conflicts_with = "output")]
    bare: bool,
}

impl Recording {
    /// Starts the recorder that the options ask for.
    pub fn start(&self, store: &tch::nn::VarStore) -> Result<Recorder> {
        Ok(if self.bare { Recorder::off() } else { Recorder::new(store, &self.output)? })
    }
}
