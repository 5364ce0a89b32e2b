//! Element types, as DLPack and as Rust name them.
#![forbid(unsafe_code)]

use std::fmt;

use bytemuck::Pod;

use crate::error::{Error, ErrorKind, Result};

const INT: u8 = 0;
const UINT: u8 = 1;
const FLOAT: u8 = 2;
const BFLOAT: u8 = 4;
const COMPLEX: u8 = 5;
const BOOL: u8 = 6;

/// `DLDataType`: the type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct DataType {
    code: u8,
    bits: u8,
    lanes: u16,
}

impl DataType {
    /// Booleans of one byte each.
    pub const BOOL: Self = Self::new(BOOL, 8, 1);

    /// `lanes` numbers of `bits` each, whose kind is the `DLDataTypeCode` `code`.
    pub const fn new(code: u8, bits: u8, lanes: u16) -> Self {
        Self { code, bits, lanes }
    }

    /// The `DLDataTypeCode`.
    pub const fn code(self) -> u8 {
        self.code
    }

    /// The size of one lane.
    pub const fn bits(self) -> u8 {
        self.bits
    }

    /// The numbers in one element: 1, except for vector types.
    pub const fn lanes(self) -> u16 {
        self.lanes
    }

    /// The bytes in one element.
    pub(super) fn size(self) -> Result<usize> {
        let bits = usize::from(self.bits) * usize::from(self.lanes);
        if bits == 0 || !bits.is_multiple_of(8) {
            let message = format!("an element of {self} does not fill one or more whole bytes");
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        Ok(bits / 8)
    }

    /// As [`size`](Self::size), which must be that of `T`.
    pub(super) fn size_as<T>(self) -> Result<usize> {
        let size = self.size()?;
        if size != size_of::<T>() {
            let (name, own) = (std::any::type_name::<T>(), size_of::<T>());
            let message = format!("{name} takes {own} bytes, but its type {self} takes {size}");
            return Err(Error::new(ErrorKind::TypeMismatch, message));
        }
        Ok(size)
    }

    /// The alignment of one real number.
    pub(super) fn align(self) -> usize {
        let bytes = self.bits / if self.code == COMPLEX { 16 } else { 8 };
        if bytes.is_power_of_two() {
            bytes.into()
        } else {
            1
        }
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.code {
            INT => write!(f, "int{}", self.bits),
            UINT => write!(f, "uint{}", self.bits),
            FLOAT => write!(f, "float{}", self.bits),
            BFLOAT => write!(f, "bfloat{}", self.bits),
            COMPLEX => write!(f, "complex{}", self.bits),
            BOOL => write!(f, "bool{}", self.bits),
            code => write!(f, "(code {code}, {} bits)", self.bits),
        }?;
        match self.lanes {
            1 => Ok(()),
            lanes => write!(f, "x{lanes}"),
        }
    }
}

/// A Rust type that DLPack has a name for. It is [`Pod`] because the other side may write any bytes.
///
/// Integers and floats have it, and with the features `half` and `num-complex` so do those
/// crates' types. Implement it to import any other type.
pub trait Element: Pod + Send {
    /// The name. If its size is not that of `Self`, exports and imports are refused.
    const DATA_TYPE: DataType;
}

macro_rules! elements {
    ($code:ident: $($type:ty),*) => {$(
        impl Element for $type {
            const DATA_TYPE: DataType = DataType::new($code, 8 * size_of::<Self>() as u8, 1);
        }
    )*};
}

elements!(INT: i8, i16, i32, i64);
elements!(UINT: u8, u16, u32, u64);
elements!(FLOAT: f32, f64);
#[cfg(feature = "half")]
elements!(FLOAT: half::f16);
#[cfg(feature = "half")]
elements!(BFLOAT: half::bf16);
#[cfg(feature = "num-complex")]
elements!(COMPLEX: num_complex::Complex<f32>, num_complex::Complex<f64>);
