//! What Multiboot 2 headers and Limine requests can ask for.

use super::*;

/// Links a kernel whose header has these `tags`, each a line of assembly.
pub(super) fn multiboot_2(shop: &Workshop, architecture: u32, tags: &[&str]) {
    let start = format!("0: .long 0xe85250d6, {architecture}, 1f - 0b, 0x17adaf2a - {architecture} - (1f - 0b)");
    let header = [&[".balign 8", &start], tags, &[".long 0, 8; 1:"]].concat().join("; .balign 8\n");
    shop.write("start.s", format!("{header}\n.globl _start; _start: hlt\n"));
    shop.link("-m32 -Wl,-N,-Ttext=0x100000,--build-id=none start.s");
}

/// Links a kernel that asks for its stack, its file, a frame buffer, the other CPUs and the memory map.
pub(super) fn limine(shop: &Workshop, revision: u64, flags: &str) {
    let kinds = ["224ef0460a8e8926", "ad97e90e83f1ed67", "9d5827dcd881dd75", "95a67b819a1b857e", "67cf3d9d378a806f"];
    let requests = kinds.map(|kind| format!(".quad 0xc7b1dd30df4c8b88, 0x0a82e883a194f07b, 0x{kind}, 0, 0, 0, 0\n"));
    let tag = format!(".quad 0xf9562b2d5c95a6c8, 0x6a7b384944536bdc, {revision}, _start");
    shop.write("start.s", format!(".globl _start; _start: hlt; .data; .balign 8; {tag}\n{}", requests.concat()));
    shop.run(&format!("gcc -nostdlib {flags} start.s -o guest"));
}

#[test]
fn a_multiboot_2_header_chooses_the_screen() {
    let shop = Workshop::new();
    for (mode, size) in [("800, 600, 32", Some((800, 600))), ("0, 0, 0", Some((1024, 768))), ("80, 25, 0", None)] {
        multiboot_2(&shop, 0, &[".long 0x10063, 8", &format!(".long 5, 20, {mode}")]);
        let image = load(&shop.guest()).unwrap();
        assert_eq!((image.protocol, image.video_mode.map(|it| (it.width, it.height))), (Protocol::Multiboot2, size));
    }
}

#[test]
fn a_kernel_that_cannot_be_loaded_is_told_what_to_change() {
    let shop = Workshop::new();
    for (architecture, tag, words) in [
        (4, "", ["another architecture", "use 0"]),
        (0, ".long 99, 8", ["unknown tag 99", "optional"]),
        (0, ".long 5, 0", ["damaged", "align"]),
        (0, ".long 2, 24, 0, 0, 0, 0", ["no entry address tag", "add one"]),
    ] {
        multiboot_2(&shop, architecture, &[tag]);
        assert_refused(load(&shop.guest()), &words);
    }
    limine(&shop, 3, "-static");
    assert_refused(load(&shop.guest()), &["0xffffffff80000000", "as a PIE"]);
}
