//! An option ROM that starts a file in Linux's boot format at its real-mode entry, once the BIOS is ready.

use crate::bytes::pack;
use crate::error::{Result, bail};
use crate::image::setup_size;
use crate::vm::devices::fw_cfg::{self, Blob, FwCfg, control};
use crate::vm::layout::{EXTENDED_START, Layout};

pub(super) const NAME: &str = "genroms/setup.bin";

/// The setup code has a segment to itself, with its heap, its stack and then the command line.
const SETUP: u64 = 0x1_0000;
const STACK_TOP: u64 = 0xe000;
/// The BIOS keeps its tables at the top of RAM.
const KEPT_BY_BIOS: u64 = 1 << 20;

const ROM_SIZE: usize = 512;
const PLUG_AND_PLAY: usize = 0x20;
const CODE: usize = 0x40;

/// Puts the parts of `file` in `device`, and gives the ROM that fetches them from there.
pub(super) fn build(
    file: &[u8],
    cmdline: Vec<u8>,
    initrd: Vec<u8>,
    layout: &Layout,
    device: &mut FwCfg,
) -> Result<Vec<u8>> {
    const USES_HEAP: u8 = 0x80;
    let (mut setup, rest) = (file[..setup_size(file)].to_vec(), file[setup_size(file)..].to_vec());
    let initrd_at =
        layout.guest_ram()[0].end.0.min(0x3800_0000).saturating_sub(KEPT_BY_BIOS + initrd.len() as u64) & !0xfff;
    if initrd_at < EXTENDED_START.0 + rest.len() as u64 {
        bail!("the image and its initrd do not fit in the guest's RAM; raise --memory");
    }
    let (ramdisk, has_initrd) = ([(initrd_at, 4), (initrd.len() as u64, 4)], !initrd.is_empty());
    setup[0x210] = 0xff;
    setup[0x211] |= USES_HEAP;
    setup[0x218..0x220].copy_from_slice(&pack(if has_initrd { &ramdisk } else { &[(0, 8)] }));
    setup[0x224..0x22c].copy_from_slice(&pack(&[(STACK_TOP - 0x200, 4), (SETUP + STACK_TOP, 4)]));

    let mut code = Vec::new();
    let parts = [
        (fw_cfg::SETUP, SETUP, setup),
        (fw_cfg::CMDLINE, SETUP + STACK_TOP, cmdline),
        (fw_cfg::KERNEL, EXTENDED_START.0, rest),
        (fw_cfg::INITRD, initrd_at, initrd),
    ];
    let segment = ((SETUP >> 4) as u16).to_le_bytes();
    // cli; mov ax, SEGMENT; then into ds, es, fs, gs and ss; mov sp, STACK_TOP; mov dx, 0x518
    code.extend([0xfa, 0xb8, segment[0], segment[1], 0x8e, 0xd8, 0x8e, 0xc0, 0x8e, 0xe0, 0x8e, 0xe8, 0x8e, 0xd0]);
    code.extend(pack(&[(0xbc, 1), (STACK_TOP, 2), (0xba, 1), (0x518, 2)]));
    for (blob, target, bytes) in parts {
        code.extend(fetch(blob, target, bytes.len()));
        device.add_blob(blob, bytes);
    }
    code.extend(pack(&[(0xea, 1), (0, 2), ((SETUP >> 4) + 0x20, 2)])); // jmp far, past the boot sector
    Ok(rom(&code))
}

/// Pushes a DMA request, and gives its address to the port in dx. All its numbers are big-endian.
fn fetch(Blob(_, key): Blob, target: u64, size: usize) -> Vec<u8> {
    let words = [target as u32, 0, size as u32, u32::from(key) << 16 | control::SELECT | control::READ];
    let pushes = words.into_iter().flat_map(|word| [&[0x66, 0x68], &word.to_be_bytes()[..]].concat());
    let request = ((SETUP + STACK_TOP - 16) as u32).to_be_bytes();
    // mov eax, REQUEST; out dx, eax; add sp, 16
    pushes.chain([0x66, 0xb8]).chain(request).chain([0x66, 0xef, 0x83, 0xc4, 16]).collect()
}

/// A ROM that has nothing to set up, and that offers `code` as a way to boot.
fn rom(code: &[u8]) -> Vec<u8> {
    const RETURN_FAR: u8 = 0xcb;
    let mut rom = vec![0; ROM_SIZE];
    rom[..4].copy_from_slice(&[0x55, 0xaa, 1, RETURN_FAR]);
    rom[0x1a] = PLUG_AND_PLAY as u8;
    rom[PLUG_AND_PLAY..][..6].copy_from_slice(b"$PnP\x01\x02");
    rom[PLUG_AND_PLAY + 0x1a] = CODE as u8;
    rom[CODE..][..code.len()].copy_from_slice(code);
    rom[ROM_SIZE - 1] = crate::bytes::checksum(&rom);
    rom
}
