//! Imports run one way: in the order in which the manual lists the folders.

use std::fs;
use std::path::{Path, PathBuf};

fn sources(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    // A test may build its input with any part.
    let paths = paths.filter(|path| !["tests", "fixture"].iter().any(|stem| path.file_stem().unwrap() == *stem));
    paths.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] }).collect()
}

#[test]
fn a_folder_imports_only_from_those_listed_before_it() {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let (_, table) = include_str!("../docs/architecture.md").split_once("| Folder in `src/`").unwrap();
    let rows = table.lines().skip(2).map_while(|row| row.strip_prefix("| `")?.split_once("/`"));
    let order = Vec::from_iter(rows.map(|(folder, _)| folder));
    for file in sources(&src).iter().filter(|file| !file.ends_with("lib.rs") && !file.ends_with("main.rs")) {
        let folder = file.strip_prefix(&src).unwrap().parent().unwrap().iter().next();
        let allowed = folder.map_or(0, |folder| {
            1 + order.iter().position(|listed| *listed == folder).unwrap_or_else(|| panic!("{folder:?} is not listed"))
        });
        let text = fs::read_to_string(file).unwrap();
        let code = String::from_iter(text.lines().filter(|line| !line.trim_start().starts_with("//")));
        for later in &order[allowed..] {
            assert!(!code.contains(&format!("crate::{later}::")), "{} imports {later}", file.display());
        }
    }
}
