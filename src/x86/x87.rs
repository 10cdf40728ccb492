//! The x87's 80-bit floats, in which 32-bit code returns a `float` or a `double`.

/// The bits of the `float` (`size` 4) or `double` that the low 80 bits of `extended` round to.
pub(crate) fn narrow(extended: u128, size: u64) -> u64 {
    const BIAS: i32 = 16383 + 63;
    let (significand, exponent) = (extended as u64, (extended >> 64) as i32 & 0x7fff);
    let magnitude = match (exponent, significand << 1) {
        (0x7fff, 0) => f64::INFINITY,
        (0x7fff, _) => f64::NAN,
        _ if significand == 0 => 0.0,
        _ => {
            let rounded = if size == 4 { f64::from(significand as f32) } else { significand as f64 };
            // In two steps, since the whole power can be out of range where the product is not.
            let power = exponent - BIAS;
            rounded * 2f64.powi(power / 2) * 2f64.powi(power - power / 2)
        }
    };
    let value = if extended >> 79 & 1 == 0 { magnitude } else { -magnitude };
    if size == 4 { (value as f32).to_bits().into() } else { value.to_bits() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_the_cpu_widens_narrows_again() {
        // As `fld` and `fstp` give them.
        let widened = [
            (0x8000_0000_0000_0000_0000, -0.0),
            (0x3fff_c000_0000_0000_0000, 1.5),
            (0xbffb_cccc_cccc_cccc_d000, -0.1),
            (0x43fe_ffff_ffff_ffff_f800, f64::MAX),
            (0x3bcd_8000_0000_0000_0000, 5e-324),
            (0xffff_8000_0000_0000_0000, f64::NEG_INFINITY),
        ];
        for (extended, value) in widened {
            assert_eq!(narrow(extended, 8), value.to_bits(), "{value}");
            assert_eq!(narrow(extended, 4), u64::from((value as f32).to_bits()), "{value}");
        }
    }
}
