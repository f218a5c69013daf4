//! Recorded layers that are named after their variables' path.

use tch::Tensor;
use tch::nn::{self, Module, Path};
use traintape::Recorder;

fn name_of(path: &Path) -> String {
    path.components().collect::<Vec<_>>().join(".")
}

/// A recorded linear layer.
pub fn linear(recorder: &Recorder, path: Path, from: i64, to: i64) -> impl Module + use<> {
    recorder.layer(&name_of(&path), nn::linear(&path, from, to, Default::default()))
}

/// Attention and a feed-forward part, each behind a norm layer, over (batch, positions, width).
pub fn transformer_block(recorder: &Recorder, path: Path, width: i64, heads: i64) -> impl Module + use<> {
    let norm = |path: Path| recorder.layer(&name_of(&path), nn::layer_norm(&path, vec![width], Default::default()));
    let linear = |part, from, to| linear(recorder, &path / part, from, to);
    let (first_norm, qkv, merge) =
        (norm(&path / "norm1"), linear("qkv", width, 3 * width), linear("merge", width, width));
    let (second_norm, up, down) =
        (norm(&path / "norm2"), linear("up", width, 4 * width), linear("down", 4 * width, width));
    nn::func(move |x| {
        // Each is (batch, heads, positions, width of a head).
        let parts = x.apply(&first_norm).apply(&qkv).unflatten(-1, [3, heads, -1]).permute([2, 0, 3, 1, 4]).unbind(0);
        let mixed = Tensor::scaled_dot_product_attention::<Tensor>(
            &parts[0], &parts[1], &parts[2], None, 0.0, false, None, false,
        );
        let x = x + mixed.transpose(1, 2).flatten(2, 3).apply(&merge);
        &x + x.apply(&second_norm).apply(&up).gelu("none").apply(&down)
    })
}
