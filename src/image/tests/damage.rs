//! Damaged media and kernels are refused in one line or loaded, and never take more memory than their guest has.

use std::ops::Range;

use fastrand::Rng;

use super::media::{APPLICATION, BIOS, UEFI, X86_64, gpt, iso, pe};
use super::protocols::{limine, multiboot_2};
use super::*;
use crate::config::Firmware;
use crate::fixture::peak_heap;
use crate::symbols::tests::damage::{damage, targets};
use crate::vm::{self, GuestTraits, Layout, Ram};

const ROUNDS: u64 = 400;
const MEMORY: u64 = 8 << 20;

/// All that comes before the first instruction.
fn boot(guest: &Guest) -> Result<()> {
    let image = load(guest)?;
    let layout = Layout::new(guest, &image, GuestTraits::default())?;
    vm::load(guest, &image, &layout, &Ram::new(&layout.regions(), Vec::new())?, false).map(drop)
}

fn fuzz(shop: &Workshop, intact: &[u8], parts: &[Range<usize>], firmware: Option<Firmware>) {
    let (guest, mut booted) = (Guest { firmware, memory: MEMORY, cpus: 2, ..shop.guest() }, 0);
    shop.write("guest", intact);
    boot(&guest).unwrap();
    for seed in 0..ROUNDS {
        shop.write("guest", damage(intact, parts, &mut Rng::with_seed(seed)));
        let peak = peak_heap(|| match std::panic::catch_unwind(|| boot(&guest).map_err(|error| error.to_string())) {
            Ok(Ok(())) => booted += 1,
            Ok(Err(message)) => assert!(message.contains("; ") && !message.contains('\n'), "seed {seed}: {message}"),
            Err(_) => panic!("with seed {seed}"),
        });
        assert!(peak as u64 <= MEMORY, "seed {seed} took {peak} bytes");
    }
    assert!(0 < booted && booted < ROUNDS, "{booted} of {ROUNDS} booted");
}

#[test]
fn damaged_media_and_applications() {
    let shop = Workshop::new();
    shop.write("rom", [0xf4; 64 << 10]);
    let rom = || Some(Firmware::File(shop.path("rom")));
    fuzz(&shop, &iso(&[BIOS, UEFI]), &[0x8000..0x8090, 0x8800..0x8850, 0x9000..0x9008, 0x9800..0x9880], rom());
    fuzz(&shop, &gpt(&[]), &[0..64, 446..512, 512..560], rom());
    fuzz(&shop, &pe(X86_64, APPLICATION), &[0x3c..0x58, 0x58..0xc8, 0xc8..0xf0], rom());
}

#[test]
fn damaged_kernels() {
    let shop = Workshop::new();
    let fuzz_guest = || fuzz(&shop, &shop.read("guest"), &targets(&shop.read("guest")), None);
    multiboot_2(&shop, 0, &[".long 5, 20, 640, 480, 32"]);
    fuzz_guest();
    multiboot_2(&shop, 0, &[".long 2, 24, 0b, 0b, 0, 0x102000", ".long 3, 12, _start"]);
    fuzz_guest();
    for (revision, flags) in [(0, "-static-pie"), (3, "-static -Wl,-Ttext-segment=0xffffffff80000000")] {
        limine(&shop, revision, flags);
        fuzz_guest();
    }
    limine(&shop, 99, "-static-pie");
    assert_refused(boot(&shop.guest()), &["base revision 99", "from an ISO"]);
}
