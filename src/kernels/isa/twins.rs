//! Plain code in the shape of CPUs that a test is not on.

use pulp::{Scalar128b, Scalar512b};

use super::{lanes::Lanes, units::Units};

#[derive(Clone, Copy)]
pub struct Narrow;

#[derive(Clone, Copy)]
pub struct Wide;

impl Lanes for Scalar128b {}
impl Lanes for Scalar512b {}

impl Units for Narrow {
    type Simd = Scalar128b;
    const NAME: &'static str = "NEON's twin";
    const BYTE_OFFSET: u8 = 0;

    fn simd(self) -> Scalar128b {
        Scalar128b
    }
}

impl Units for Wide {
    type Simd = Scalar512b;
    const NAME: &'static str = "AVX-512's twin";
    const HAS_BF16: bool = true;

    fn simd(self) -> Scalar512b {
        Scalar512b
    }
}
