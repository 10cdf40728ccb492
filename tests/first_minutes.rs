//! The commands that help before a first run, on the guest of the demo.
#![cfg(feature = "kvm")]

use std::fs;
use std::path::Path;
use std::process::Command;

const GUEST: &str = concat!(env!("OUT_DIR"), "/demo.elf");

/// The exit status, and what it printed.
fn run(program: &str, folder: &Path, arguments: &[&str]) -> (i32, String) {
    let output = Command::new(program).current_dir(folder).args(arguments).env("COLUMNS", "80").output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

fn guestflow(folder: &Path, arguments: &[&str]) -> (i32, String) {
    run(env!("CARGO_BIN_EXE_guestflow"), folder, arguments)
}

fn printed(arguments: &[&str]) -> String {
    let (status, text) = guestflow(Path::new("/"), arguments);
    assert_eq!(status, 0, "{text}");
    text
}

#[test]
fn a_starter_file_is_valid_with_or_without_its_suggestions() {
    let folder = tempfile::tempdir().unwrap();
    let (folder, image) = (folder.path(), "a \"guest\"\\.elf");
    fs::copy(GUEST, folder.join(image)).unwrap();
    fs::create_dir(folder.join("below")).unwrap();
    for file in ["probes.toml", "below/probes.toml"] {
        assert_eq!(guestflow(folder, &["init", image, "-o", file]).0, 0);
        let (status, listing) = guestflow(folder, &["check", "-c", file]);
        assert!(status == 0 && listing.contains("heap_alloc: module trace, call"), "{listing}");
        assert!(listing.lines().all(|line| line.chars().count() <= 80), "{listing}");
    }

    let text = fs::read_to_string(folder.join("probes.toml")).unwrap();
    let is_setting = |line: &&str| line.starts_with("[[") || line.split(' ').nth(1) == Some("=");
    let edited =
        Vec::from_iter(text.lines().map(|line| line.strip_prefix("# ").filter(is_setting).unwrap_or(line))).join("\n");
    fs::write(folder.join("probes.toml"), &edited).unwrap();
    let (status, listing) = guestflow(folder, &["check", "-c", "probes.toml"]);
    assert!(status == 0 && listing.contains("closer-look"), "{listing}");

    assert_eq!(guestflow(folder, &["init", image]).0, 125);
    assert_eq!(fs::read_to_string(folder.join("probes.toml")).unwrap(), edited);
}

#[test]
fn a_starter_file_for_an_image_without_symbols_probes_its_entry() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("boot.bin"), [0x90, 0xf4]).unwrap();
    assert_eq!(guestflow(folder.path(), &["init", "boot.bin", "--flat", "real"]).0, 0);
    let (status, listing) = guestflow(folder.path(), &["check", "-c", "probes.toml"]);
    assert!(status == 0 && listing.contains("0x7c00") && listing.contains("nop"), "{listing}");
}

#[test]
fn symbols_and_disasm_agree_with_objdump() {
    let (_, dump) = run("objdump", Path::new("/"), &["--disassemble=serve", "--no-show-raw-insn", GUEST]);
    let expected =
        Vec::from_iter(dump.lines().filter_map(|line| Some(format!("0x{}", line.split_once(":\t")?.0.trim()))));
    let listing = printed(&["disasm", GUEST, "serve"]);
    let addresses =
        listing.lines().filter_map(|line| line.split_whitespace().next()).filter(|word| word.starts_with("0x"));
    assert_eq!(Vec::from_iter(addresses), expected);
    assert!(listing.contains("<heap_alloc>") && listing.contains("*buffer = checksum(request->client);"), "{listing}");
    assert_eq!(printed(&["disasm", GUEST, &expected[2]]).matches(&format!("=> {}", expected[2])).count(), 1);

    let symbols = printed(&["symbols", GUEST, "se*"]);
    let rows = Vec::from_iter(symbols.lines().skip(1));
    assert!(rows.len() == 1 && rows[0].starts_with(&expected[0]) && rows[0].ends_with("*request) -> int"), "{symbols}");
    for command in ["symbols", "disasm"] {
        let (status, message) = guestflow(Path::new("/"), &[command, GUEST, "sreve"]);
        assert!(status == 125 && message.contains("did you mean `serve`"), "{message}");
    }
}

#[test]
fn compressed_debug_sections_are_read_unless_they_misstate_their_size() {
    use object::{Object, ObjectSection};

    let folder = tempfile::tempdir().unwrap();
    let (folder, plain) = (folder.path(), printed(&["symbols", GUEST]));
    for format in ["zlib-gnu", "zlib-gabi", "zstd"] {
        let flag = format!("--compress-debug-sections={format}");
        assert_eq!(run("objcopy", folder, &[&flag, GUEST, "packed"]), (0, String::new()));
        assert_eq!(guestflow(folder, &["symbols", "packed"]), (0, plain.clone()), "{format}");

        let bytes = fs::read(folder.join("packed")).unwrap();
        let file = object::File::parse(&*bytes).unwrap();
        let section = file.section_by_name(".debug_info").or(file.section_by_name(".zdebug_info")).unwrap();
        assert_ne!(section.compressed_data().unwrap().format, object::CompressionFormat::None);
        // The lowest byte of the size, which GNU's header stores big-endian.
        let size_at = section.file_range().unwrap().0 as usize + if format == "zlib-gnu" { 11 } else { 8 };
        for change in [1, -1] {
            let mut damaged = bytes.clone();
            damaged[size_at] = damaged[size_at].wrapping_add_signed(change);
            fs::write(folder.join("damaged"), damaged).unwrap();
            let (status, listing) = guestflow(folder, &["symbols", "damaged"]);
            assert!(status == 0 && listing.contains("serve") && !listing.contains("*request"), "{format}: {listing}");
        }
    }
}

#[test]
fn bash_completes_commands_and_flags() {
    let script = printed(&["completions", "bash"]);
    for (words, expected) in [("guestflow exp", "export"), ("guestflow report --fail-if-n", "--fail-if-none")] {
        let complete = r#"COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
            _guestflow guestflow "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[*]}""#;
        let (_, offered) = run("bash", Path::new("/"), &["-c", &format!("{script}\nCOMP_WORDS=({words}); {complete}")]);
        assert_eq!(offered.trim(), expected);
    }
}

#[test]
fn the_manual_page_has_a_section_for_each_command() {
    let (help, page) = (printed(&["--help"]), printed(&["man"]));
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let commands = Vec::from_iter(
        listed.filter_map(|line| line[2..].split(' ').next()).filter(|name| !["", "help"].contains(name)),
    );
    assert!(commands.len() > 10 && page.contains(r"\-\-fail\-if\-any"));
    commands
        .iter()
        .for_each(|name| assert!(page.contains(&format!(".SH \"GUESTFLOW {}\"", name.to_uppercase())), "{name}"));
}
