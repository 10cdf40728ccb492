//! Imports run one way: between the top-level folders in the manual's order, and in no circle at any depth.
//!
//! In each folder, the nodes are its child modules and the code of its own `mod.rs`. An import or a path is an edge to
//! the module that defines the item, whichever re-exports lie between. `mod` lines, re-exports and `#[cfg(test)]` items
//! are no edges. Nor are method calls, since only the compiler knows where they lead.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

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

#[test]
fn no_imports_form_a_circle() {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let circles = Crate::load(&|file| fs::read_to_string(src.join(file)).ok()).circles();
    assert!(circles.is_empty(), "move what these files share into a file below them:\n\n{}", circles.join("\n"));
}

/// The parts of `a::b::c`.
type Segments = Vec<String>;
/// Gives the text of a file, by its path from `src/`.
type Read<'a> = &'a dyn Fn(&str) -> Option<String>;
/// From node to node: which file uses which items of which other.
type Graph<'a> = BTreeMap<&'a str, BTreeMap<&'a str, BTreeMap<(&'a str, &'a str), BTreeSet<String>>>>;

const ITEMS: [&str; 8] = ["const", "enum", "fn", "macro_rules", "static", "struct", "trait", "type"];

#[derive(Default)]
struct Module {
    file: String,
    defined: BTreeSet<String>,
    /// What each `use` binds, with `*` as the name of a glob.
    imports: Vec<(String, Segments)>,
    /// The paths in its code and in its private imports.
    used: BTreeSet<Segments>,
}

#[derive(Default)]
struct Crate(BTreeMap<Segments, Module>);

fn is(token: Option<&TokenTree>, text: &str) -> bool {
    token.is_some_and(|token| !matches!(token, TokenTree::Group(_)) && token.to_string() == text)
}

fn inside(token: Option<&TokenTree>, delimiter: Delimiter) -> Option<Vec<TokenTree>> {
    let TokenTree::Group(group) = token? else { return None };
    (group.delimiter() == delimiter).then(|| group.stream().into_iter().collect())
}

fn after_visibility(tokens: &[TokenTree]) -> &[TokenTree] {
    let is_restricted = inside(tokens.get(1), Delimiter::Parenthesis).is_some();
    if is(tokens.first(), "pub") { &tokens[1 + usize::from(is_restricted)..] } else { tokens }
}

/// What follows the item that `tokens` start with, if only tests compile it.
fn after_test_item(tokens: &[TokenTree]) -> Option<&[TokenTree]> {
    let attribute = tokens.get(1).filter(|_| is(tokens.first(), "#"))?.to_string().replace(' ', "");
    let item = after_visibility(&tokens[2..]);
    let is_item = ITEMS.iter().chain(&["impl", "mod", "use", "#"]).any(|keyword| is(item.first(), keyword));
    let is_for_tests = attribute == "[cfg(test)]" || attribute.starts_with("[cfg(all(test,");
    let is_end = |token| is(Some(token), ";") || inside(Some(token), Delimiter::Brace).is_some();
    (is_item && is_for_tests).then(|| Some(&item[item.iter().position(is_end)? + 1..]))?
}

/// The names that the tree of a `use` binds, each with its path.
fn bindings(mut path: Segments, tree: &[TokenTree]) -> Vec<(String, Segments)> {
    let mut parts = tree.split(|token| is(Some(token), "as"));
    for token in parts.next().into_iter().flatten().filter(|token| !is(Some(token), ":")) {
        if let Some(list) = inside(Some(token), Delimiter::Brace) {
            let branches = list.split(|token| is(Some(token), ",")).filter(|branch| !branch.is_empty());
            return branches.flat_map(|branch| bindings(path.clone(), branch)).collect();
        }
        path.extend((path.is_empty() || !is(Some(token), "self")).then(|| token.to_string()));
    }
    let name = parts.next().map(|alias| alias[0].to_string()).or(path.last().cloned());
    Vec::from_iter(name.map(|name| (name, path)))
}

impl Crate {
    fn load(read: Read) -> Self {
        let mut all = Self::default();
        all.add_file(Vec::new(), &["lib.rs".into()], read);
        all
    }

    fn add_file(&mut self, name: Segments, files: &[String], read: Read) {
        let found = files.iter().find_map(|file| Some((file.clone(), read(file)?)));
        let (file, text) = found.unwrap_or_else(|| panic!("none of {files:?} exists"));
        let tokens = Vec::from_iter(text.parse::<TokenStream>().unwrap());
        self.0.insert(name.clone(), Module { file, ..Module::default() });
        self.scan(&name, &tokens, true, read);
    }

    /// Works on tokens and not on a syntax tree, so that it sees into macro calls.
    fn scan(&mut self, name: &Segments, mut rest: &[TokenTree], is_top_level: bool, read: Read) {
        while !rest.is_empty() {
            let module = self.0.get_mut(name).unwrap();
            let item = after_visibility(rest);
            rest = match item {
                _ if let Some(after) = after_test_item(rest) => after,
                [keyword, child, body, after @ ..] if is(Some(keyword), "mod") => {
                    let child = [&name[..], &[child.to_string()]].concat();
                    if let Some(body) = inside(Some(body), Delimiter::Brace) {
                        let inline = Module { file: module.file.clone(), ..Module::default() };
                        self.0.insert(child.clone(), inline);
                        self.scan(&child, &body, true, read);
                    } else {
                        let files = [".rs", "/mod.rs"].map(|ending| child.join("/") + ending);
                        self.add_file(child, &files, read);
                    }
                    after
                }
                // `use<..>` is a bound.
                [keyword, after @ ..] if is(Some(keyword), "use") && !is(after.first(), "<") => {
                    let (tree, after) = after.split_at(after.iter().position(|token| is(Some(token), ";")).unwrap());
                    let bound = bindings(Vec::new(), tree);
                    let is_private = item.len() == rest.len();
                    module.used.extend(bound.iter().filter(|_| is_private).map(|(_, path)| path.clone()));
                    module.imports.extend(bound);
                    after
                }
                [keyword, after @ ..] if ITEMS.iter().any(|item| is(Some(keyword), item)) => {
                    let defined = after.iter().find(|token| !is(Some(token), "!") && !is(Some(token), "mut"));
                    module.defined.extend(defined.filter(|_| is_top_level).map(TokenTree::to_string));
                    // The name of a method is no path.
                    &after[usize::from(is(Some(keyword), "fn") && matches!(after[0], TokenTree::Ident(_)))..]
                }
                [TokenTree::Group(group), after @ ..] => {
                    self.scan(name, &Vec::from_iter(group.stream()), false, read);
                    after
                }
                [TokenTree::Ident(first), after @ ..] => {
                    let (mut path, mut after) = (vec![first.to_string()], after);
                    while let [a, b, TokenTree::Ident(next), more @ ..] = after
                        && [a, b].iter().all(|colon| is(Some(colon), ":"))
                    {
                        path.push(next.to_string());
                        after = more;
                    }
                    let is_field = path.len() == 1 && is(after.first(), ":") && !is(after.get(1), ":");
                    module.used.extend((!is_field).then_some(path));
                    after
                }
                [a, b, after @ ..] if is(Some(a), ".") && is(Some(b), ".") => after,
                [a, TokenTree::Ident(_), after @ ..] if is(Some(a), ".") => after,
                _ => item.get(1..).unwrap_or_default(),
            };
        }
    }

    /// The module that `path` leads to from the module `from`, and the item there unless it is the module itself.
    /// `None` for what is not in this crate. Globs may lead round in a circle, so `depth` ends the search.
    fn resolve(&self, from: &[String], path: &[String], depth: usize) -> Option<(Segments, Option<String>)> {
        let Some((name, rest)) = path.split_first() else { return Some((from.into(), None)) };
        let (module, child) = (&self.0[from], [from, std::slice::from_ref(name)].concat());
        let follow = |start: &[String]| self.resolve(from, &[start, rest].concat(), depth.checked_sub(1)?);
        // A function may share the name of a module, but nothing can follow it in a path.
        let is_defined = module.defined.contains(name) && (rest.is_empty() || name.starts_with(char::is_uppercase));
        let mut imports = module.imports.iter().filter(|(bound, _)| bound == name);
        let globs = module.imports.iter().filter(|(bound, _)| bound == "*");
        let mut globs = globs.map(|(_, glob)| [&glob[..glob.len() - 1], std::slice::from_ref(name)].concat());
        match name.as_str() {
            "crate" => self.resolve(&[], rest, depth),
            "super" => self.resolve(from.split_last()?.1, rest, depth),
            "self" => self.resolve(from, rest, depth),
            _ if is_defined || name == "*" => Some((from.into(), Some(name.clone()))),
            _ if self.0.contains_key(&child) && !rest.is_empty() => self.resolve(&child, rest, depth),
            _ => (imports.find_map(|(_, import)| follow(import)))
                .or_else(|| self.0.contains_key(&child).then_some((child, None)))
                .or_else(|| globs.find_map(|through| follow(&through))),
        }
    }

    /// The graph of each folder.
    fn graphs(&self) -> BTreeMap<&[String], Graph<'_>> {
        let mut graphs = BTreeMap::<_, Graph>::new();
        for (from, user) in &self.0 {
            for (to, item) in user.used.iter().filter_map(|path| self.resolve(from, path, 6)) {
                let (to, owner) = self.0.get_key_value(&to).unwrap();
                let Some(item) = item.filter(|_| user.file != owner.file) else { continue };
                let shared = from.iter().zip(to).take_while(|(a, b)| a == b).count();
                let [a, b] = [from, to].map(|module| module.get(shared).map_or("mod.rs", String::as_str));
                let edge = graphs.entry(&from[..shared]).or_default().entry(a).or_default().entry(b).or_default();
                edge.entry((&user.file, &owner.file)).or_default().insert(item);
            }
        }
        graphs
    }

    /// A description of the shortest circle through each node that is on one.
    fn circles(&self) -> Vec<String> {
        let mut descriptions = Vec::new();
        for (folder, graph) in self.graphs() {
            let mut seen = BTreeSet::new();
            let circles = graph.keys().filter_map(|node| shortest_circle(&graph, node));
            for circle in circles.filter(|circle| seen.insert(BTreeSet::from_iter(circle.clone()))) {
                let mut text = format!("in src/{}: {}\n", folder.join("/"), circle.join(" -> "));
                for ((user, owner), items) in circle.windows(2).flat_map(|pair| &graph[pair[0]][pair[1]]) {
                    text += &format!("  {user} uses {} of {owner}\n", Vec::from_iter(items.clone()).join(", "));
                }
                descriptions.push(text);
            }
        }
        descriptions
    }
}

/// The nodes from `start` back to it.
fn shortest_circle<'a>(graph: &Graph<'a>, start: &'a str) -> Option<Vec<&'a str>> {
    let (mut paths, mut seen) = (VecDeque::from([vec![start]]), BTreeSet::new());
    while let Some(path) = paths.pop_front() {
        for &next in graph.get(path.last()?).into_iter().flat_map(BTreeMap::keys) {
            let longer = [&path[..], &[next]].concat();
            if next == start {
                return Some(longer);
            }
            paths.extend(seen.insert(next).then_some(longer));
        }
    }
    None
}

/// Has no circle: `high` uses `low`, `low/mod.rs` uses `a`, and `b` uses `a`.
const EXAMPLE: [(&str, &str); 8] = [
    ("lib.rs", "mod high; mod low; pub use high::Top;"),
    ("high/mod.rs", "mod deep; pub use deep::top::{Top, top};"),
    ("high/deep/mod.rs", "pub mod top;"),
    ("high/deep/top.rs", "use crate::low::{self, A}; pub struct Top(A, low::Low); pub fn top() {}"),
    ("low/mod.rs", "mod a; mod b; pub use a::A; pub use b::{B as Renamed, *}; pub struct Low(A);"),
    ("low/a.rs", "pub struct A;"),
    ("low/b.rs", "use super::A; pub struct B(A); pub const fn make() {}"),
    ("low/tests.rs", "use crate::Top;"),
];

/// The circles in the example, with `code` added to `file`.
fn circles_with(file: &str, code: &str) -> String {
    let read = |wanted: &str| {
        let (_, text) = EXAMPLE.iter().find(|(name, _)| *name == wanted)?;
        Some(format!("{text} {}", if wanted == file { code } else { "" }))
    };
    Crate::load(&read).circles().concat()
}

#[test]
fn a_circle_between_two_files_is_found_however_it_is_written() {
    let expected = "in src/low: a -> b -> a\n  low/a.rs uses B of low/b.rs\n  low/b.rs uses A of low/a.rs\n";
    for code in [
        "use super::b::B;",
        "use crate::{low::{b::{B as Other}}};",
        "use super::b; fn f(_: b::B) {}",
        "fn f() { use super::b::B; }",
        "fn f() { println!(\"{}\", crate::low::b::B::new()); }",
        "fn f() -> Wrapper { Wrapper { ..super::b::B::new() } }",
        "mod inline { impl super::super::b::B {} }",
        "#[cfg(test)] use std::{fs, io}; #[cfg(not(test))] use super::b::B;",
    ] {
        assert_eq!(circles_with("low/a.rs", code), expected, "{code}");
    }
    assert!(circles_with("low/a.rs", "use super::b::*;").contains("low/a.rs uses * of low/b.rs"));
}

#[test]
fn a_circle_between_deep_files_of_two_folders_is_found() {
    let found = circles_with("low/b.rs", "use crate::high::deep::top::Top;");
    assert!(found.starts_with("in src/: high -> low -> high\n"), "{found}");
    assert!(found.contains("high/deep/top.rs uses A of low/a.rs"), "{found}");
    assert!(found.contains("low/b.rs uses Top of high/deep/top.rs"), "{found}");
}

#[test]
fn a_circle_through_a_re_export_is_found() {
    for (code, edge) in [
        ("use super::Renamed;", "low/a.rs uses B of low/b.rs"),
        ("fn f() { super::make() }", "low/a.rs uses make of low/b.rs"),
        ("use crate::Top;", "low/a.rs uses Top of high/deep/top.rs"),
        ("use crate::high::*; fn f() { top() }", "low/a.rs uses top of high/deep/top.rs"),
    ] {
        assert!(circles_with("low/a.rs", code).contains(edge), "{code}");
    }
}

#[test]
fn a_circle_between_a_folders_own_code_and_its_child_is_found() {
    let expected = "in src/low: a -> mod.rs -> a\n  low/a.rs uses Low of low/mod.rs\n  low/mod.rs uses A of low/a.rs\n";
    assert_eq!(circles_with("low/a.rs", "use super::Low;"), expected);
}

#[test]
fn a_circle_of_three_is_found() {
    let files = [
        ("lib.rs", "mod a; mod b; mod c;"),
        ("a.rs", "struct A(crate::b::B);"),
        ("b.rs", "struct B(crate::c::C);"),
        ("c.rs", "struct C(crate::a::A);"),
    ];
    let circles = Crate::load(&|wanted| Some(files.iter().find(|(name, _)| *name == wanted)?.1.into())).circles();
    assert!(matches!(&circles[..], [only] if only.starts_with("in src/: a -> b -> c -> a\n")), "{circles:?}");
}

#[test]
fn tests_comments_and_re_exports_close_no_circle() {
    for (file, code) in [
        ("low/a.rs", ""),
        ("low/a.rs", "#[cfg(test)] mod tests { use crate::Top; }"),
        ("low/a.rs", "#[cfg(all(test, unix))] pub(crate) fn fixture() -> crate::Top {}"),
        ("low/a.rs", "/// See [`crate::Top`].\nconst NAME: &str = \"super::b::B\"; // super::Low"),
        ("low/a.rs", "pub use super::b::B;"),
        ("low/mod.rs", "#[cfg(test)] mod tests;"),
    ] {
        assert_eq!(circles_with(file, code), "", "{code}");
    }
}
