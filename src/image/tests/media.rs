//! CDs, disks and EFI applications, laid out by hand from ISO 9660, El Torito, and the UEFI and PE specifications.

use super::*;
use crate::bytes::pack;
use crate::config::Firmware;
use crate::image::media::Medium;

pub(super) const BIOS: u8 = 0;
pub(super) const UEFI: u8 = 0xef;
pub(super) const X86_64: u64 = 0x8664;
pub(super) const APPLICATION: u64 = 10;

fn laid_out(size: usize, parts: &[(usize, &[u8])]) -> Vec<u8> {
    let mut file = vec![0; size];
    parts.iter().for_each(|(at, bytes)| file[*at..][..bytes.len()].copy_from_slice(bytes));
    file
}

/// 24 sectors, with a boot image for each of the `platforms`.
pub(super) fn iso(platforms: &[u8]) -> Vec<u8> {
    let section =
        |(index, platform)| laid_out(64, &[(0, &[if index == 0 { 1 } else { 0x91 }, platform]), (32, &[0x88])]);
    let catalog = Vec::from_iter(platforms.iter().copied().enumerate().flat_map(section));
    let volume = laid_out(2048, &[(0, b"\x01CD001\x01"), (80, &[24]), (128, &[0, 8])]);
    let boot_record = laid_out(2048, &[(0, b"\0CD001\x01EL TORITO SPECIFICATION"), (71, &[19])]);
    laid_out(24 * 2048, &[(0x8000, &volume), (0x8800, &boot_record), (0x9000, b"\xffCD001\x01"), (0x9800, &catalog)])
}

/// 128 sectors, with a protective partition and the header of a GPT.
pub(super) fn gpt(boot_code: &[u8]) -> Vec<u8> {
    let header = [&b"EFI PART"[..], &pack(&[(0x1_0000, 4), (92, 4), (0, 8), (1, 8), (127, 8)])].concat();
    laid_out(128 * 512, &[(0, boot_code), (450, &[0xee]), (510, &[0x55, 0xaa]), (512, &header)])
}

/// PE32+, with one section of code.
pub(super) fn pe(machine: u64, subsystem: u64) -> Vec<u8> {
    let header = pack(&[(0x4550, 4), (machine, 2), (1, 2), (0, 4), (0, 8), (112, 2), (0x22, 2)]);
    let optional = laid_out(112, &[(0, &[0x0b, 2]), (16, &[0, 0x10]), (68, &pack(&[(subsystem, 2)]))]);
    let section = [&b".text\0\0\0"[..], &pack(&[0x200, 0x1000, 0x200, 0x200, 0, 0, 0, 0x6000_0020].map(|it| (it, 4)))];
    laid_out(0x400, &[(0, b"MZ"), (0x3c, &[0x40]), (0x40, &[header, optional, section.concat()].concat())])
}

#[test]
fn the_firmware_suits_the_medium_and_is_a_bios_if_both_do() {
    let shop = Workshop::new();
    let (bios, uefi) = (Firmware::Bios, Firmware::Uefi);
    for (file, expected) in [
        (iso(&[BIOS]), &bios),
        (iso(&[UEFI]), &uefi),
        (iso(&[UEFI, BIOS]), &bios),
        (gpt(&[]), &uefi),
        (gpt(&[0xeb]), &bios),
    ] {
        shop.write("guest", file);
        let medium = Medium::open(&shop.path("guest")).unwrap();
        let bootable = if medium.is_cd() { medium.as_cd() } else { medium.as_disk() };
        assert_eq!(&bootable.unwrap().choose(None).unwrap(), expected);
    }
}

#[test]
fn each_bad_medium_or_application_gets_its_cause_and_its_fix() {
    let shop = Workshop::new();
    let (any, bios, uefi) = (None, Some(Firmware::Bios), Some(Firmware::Uefi));
    let cases: [(&str, &[u8], _, _); _] = [
        ("os.iso", &iso(&[BIOS])[..40 << 10], &any, ["truncated: it has 40K of its 48K", "again"]),
        ("os.iso", &iso(&[BIOS])[..1000], &any, ["truncated", "again"]),
        ("os.iso", &iso(&[]), &any, ["nothing to boot", "grub-mkrescue"]),
        ("os.iso", &iso(&[1]), &any, ["nothing to boot on a PC", "grub-mkrescue"]),
        ("os.iso", &iso(&[UEFI]), &bios, ["no boot code", "--firmware uefi"]),
        ("os.iso", &iso(&[BIOS]), &uefi, ["no EFI", "--firmware bios"]),
        ("os.img", &gpt(&[])[..32 << 10], &any, ["truncated: it has 32K of its 64K", "again"]),
        ("os.img", &gpt(&[]), &bios, ["no boot code", "--firmware uefi"]),
        ("os.img", &[0; 4096], &any, ["nothing to boot", "55 AA"]),
        ("os.img", b"QFI\xfb", &any, ["qcow2", "qemu-img convert"]),
        ("os.efi", &pe(X86_64, APPLICATION)[..0x300], &any, ["truncated", "again"]),
        ("os.efi", &pe(0xaa64, APPLICATION), &any, ["AArch64", "build it for x86-64"]),
        ("os.efi", &pe(0x14c, APPLICATION), &any, ["32-bit", "build it for x86-64"]),
        ("os.efi", &pe(X86_64, 3), &any, ["not for EFI", "efi_application"]),
        ("os.efi", &pe(X86_64, APPLICATION), &bios, ["BIOS cannot", "--firmware uefi"]),
    ];
    for (name, bytes, firmware, [cause, fix]) in cases {
        shop.write(name, bytes);
        let (path, guest) = (shop.path(name), Guest { firmware: firmware.clone(), ..Guest::default() });
        assert_refused(load(&Guest { image: path.clone(), ..guest.clone() }), &[name, cause, fix]);
        match name {
            "os.iso" => assert_refused(load(&Guest { cdroms: vec![path], ..guest }), &[name, cause, fix]),
            "os.img" => assert_refused(load(&Guest { disk: Some(path), ..guest }), &[name, cause, fix]),
            _ => {}
        }
    }
    shop.run("truncate -s 8G blank");
    assert_refused(load(&Guest::new(shop.path("blank"))), &["nothing to boot", "install a boot loader"]);
}

#[test]
fn a_cd_of_data_is_passed_over_for_a_disk_that_boots() {
    let shop = Workshop::new();
    shop.write("data.iso", iso(&[]));
    shop.write("disk", gpt(&[0xeb]));
    match load(&Guest { cdroms: vec![shop.path("data.iso")], disk: Some(shop.path("disk")), ..Guest::default() }) {
        Ok(image) => assert_eq!(image.path, shop.path("disk")),
        refusal => assert_refused(refusal, &["SeaBIOS", "is not installed"]),
    }
}
