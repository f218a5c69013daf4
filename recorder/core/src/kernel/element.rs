//! The element types that the kernels read.

use std::ops::Sub;

use bytemuck::Pod;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use strum::{EnumIter, IntoStaticStr};

/// An element type, named as PyTorch names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
#[allow(missing_docs, reason = "the names say it all")]
pub enum DType {
    Float32,
    Bfloat16,
    Float16,
    Int64,
    Bool,
    Float64,
    Int32,
    Int16,
    Int8,
    Uint8,
    Uint16,
    Uint32,
    Uint64,
}

/// Evaluates an expression with a type name bound to the dtype's [`Element`].
macro_rules! with_element {
    ($dtype:expr, $element:ident => $body:expr) => {
        $crate::kernel::with_element!(@arms $dtype, $element, $body;
            Float32 f32, Bfloat16 half::bf16, Float16 half::f16, Float64 f64, Bool u8,
            Int8 i8, Int16 i16, Int32 i32, Int64 i64, Uint8 u8, Uint16 u16, Uint32 u32, Uint64 u64)
    };
    (@arms $dtype:expr, $element:ident, $body:expr; $($variant:ident $type:ty),*) => {
        match $dtype {
            $($crate::kernel::DType::$variant => {
                type $element = $type;
                $body
            })*
        }
    };
}
pub(crate) use with_element;

impl DType {
    /// The bytes in one element.
    pub fn size(self) -> usize {
        with_element!(self, E => size_of::<E>())
    }
}

/// `f32` or `f64`: what every element is widened to.
pub(crate) trait Float: Pod + Default + PartialOrd + Sub<Output = Self> + Into<f64> {
    fn as_singles(block: &[Self]) -> Option<&[f32]>;
}

impl Float for f32 {
    #[inline(always)]
    fn as_singles(block: &[Self]) -> Option<&[f32]> {
        Some(block)
    }
}

impl Float for f64 {
    #[inline(always)]
    fn as_singles(_: &[Self]) -> Option<&[f32]> {
        None
    }
}

pub(crate) trait Element: Pod {
    type Wide: Float;

    /// The block as floats, in `buffer` unless it is floats already.
    fn widen<'a>(block: &'a [Self], buffer: &'a mut Vec<Self::Wide>) -> &'a [Self::Wide];

    /// The element's bits, padded with zeros.
    #[inline(always)]
    fn bits(self) -> u64 {
        match size_of::<Self>() {
            1 => bytemuck::cast::<_, u8>(self).into(),
            2 => bytemuck::cast::<_, u16>(self).into(),
            4 => bytemuck::cast::<_, u32>(self).into(),
            _ => bytemuck::cast(self),
        }
    }
}

macro_rules! already_wide {
    ($($type:ty),*) => {$(
        impl Element for $type {
            type Wide = Self;

            #[inline(always)]
            fn widen<'a>(block: &'a [Self], _: &'a mut Vec<Self>) -> &'a [Self] {
                block
            }
        }
    )*};
}
already_wide!(f32, f64);

macro_rules! widened {
    ($($type:ty),* => $wide:ty, |$element:ident| $convert:expr) => {$(
        impl Element for $type {
            type Wide = $wide;

            #[inline(always)]
            fn widen<'a>(block: &'a [Self], buffer: &'a mut Vec<$wide>) -> &'a [$wide] {
                buffer.resize(block.len(), 0.0);
                for (wide, &$element) in buffer.iter_mut().zip(block) {
                    *wide = $convert;
                }
                buffer
            }
        }
    )*};
}
widened!(bf16 => f32, |element| f32::from_bits(u32::from(element.to_bits()) << 16));
widened!(i8, i16, u8, u16 => f32, |element| f32::from(element));
widened!(i32, i64, u32, u64 => f64, |element| element as f64);

impl Element for f16 {
    type Wide = f32;

    #[inline(always)]
    fn widen<'a>(block: &'a [Self], buffer: &'a mut Vec<f32>) -> &'a [f32] {
        buffer.resize(block.len(), 0.0);
        block.convert_to_f32_slice(buffer);
        buffer
    }
}
