use super::{block, written};
use crate::addr::VirtAddr;
use crate::recording::fixture::{self, Fixture};
use crate::recording::{Detail, FunctionGraph, Header, Phase, Place, Recording, Row};
use crate::report::{CallTree, Filter};

/// As g++ mangles them.
const OVERLOADS: [(&str, u32); 2] = [("_ZN3Box3putEi", 10), ("_ZN3Box3putEPKcm", 20)];

/// Overload `n` is at `n << 8`, is called `n` times, and leaves a marker in each call. The host leaves the last.
fn recording() -> Recording {
    let mut fixture = Fixture::new(Header::default());
    let (probe, markers, text, mut id) = (fixture.probe("put"), fixture.probe("marker"), fixture.field("text"), 0);
    let marker = Row { place: None, ..fixture.site(markers, 0, "", Phase::Marker) };
    for (number, (mangled, line)) in (1..).zip(OVERLOADS) {
        let (start, file, line) = (VirtAddr(number << 8), Some("/src/lib/box.cc"), Some(line));
        let place = fixture.place(Place { file: file.map(Into::into), line, ..fixture::place(start.0, "Box::put") });
        fixture.mangled(mangled, start.0);
        let blocks = vec![block(start, "ret", file, &[line])];
        fixture.graph(FunctionGraph { name: "Box::put".into(), entry: start, blocks });
        let [enter, leave] = [Phase::Enter, Phase::Return].map(|it| fixture.site(probe, start.0, "Box::put", it));
        let inside = fixture.place(Place { symbol: "Box::put+0x4".into(), ..fixture::place(start.0 + 4, "Box::put") });
        for _ in 0..number {
            id += 1;
            let values = vec![(text, "a long text ".repeat(12).into())];
            fixture.row(id, Row { place, values, details: vec![Detail::Id(id)], ..enter.clone() });
            fixture.row(id, Row { addr: start + 4, place: inside, ..marker.clone() });
            fixture.row(id, Row { place, details: vec![Detail::Id(id), Detail::Duration(5)], ..leave.clone() });
        }
    }
    fixture.row(9, marker);
    fixture.finish()
}

#[test]
fn a_function_is_found_by_signature_mangled_name_or_line() {
    let recording = recording();
    let enters = |place: &str| recording.count(&Filter::new().at(place).phase(Phase::Enter));
    for name in [
        "Box::put(char const*, unsigned long)",
        "Box::put(const char *, unsigned long)",
        "_ZN3Box3putEPKcm",
        "box.cc:20",
        "lib/box.cc:20",
    ] {
        assert_eq!(enters(name).unwrap(), 2, "{name}");
        let graph = recording.flow_graph(name, &Filter::new()).unwrap();
        assert_eq!(Vec::from_iter(graph.counts()), [(VirtAddr(0x200), Some(2))], "{name}");
    }
    assert_eq!(["Box::put", "Box::put(int)", "box.cc:10..box.cc:20"].map(|name| enters(name).unwrap()), [3, 1, 3]);
    assert!(enters("box.cc:19").unwrap_err().to_string().contains("the nearest is `box.cc:20`"));
    assert!(enters("ox.cc:20").unwrap_err().to_string().contains("did you mean `box.cc`"));
    assert!(recording.flow_graph("Box::put", &Filter::new()).unwrap_err().to_string().contains("`Box::put(int)`"));
}

#[test]
fn statistics_tell_overloads_and_markers_apart() {
    let stats = recording().stats(&Filter::new()).unwrap();
    let functions = Vec::from_iter(stats.functions.iter().map(|(name, calls)| (name.as_str(), calls.count)));
    assert_eq!(functions, [("Box::put(char const*, unsigned long)", 2), ("Box::put(int)", 1)]);
    let sites = Vec::from_iter(stats.sites.iter().map(|(_, it)| (it.addr.0, it.hits)));
    assert_eq!(sites, [(0x204, 2), (0, 1), (0x104, 1)]);
    let tables = written(|out| stats.write_tables(9, None, false, out));
    assert!(tables.contains("Box::put+0x4") && tables.contains("(host)") && !tables.contains("0x0"), "{tables}");
}

#[test]
fn trees_and_histograms_wrap_and_lose_nothing() {
    let recording = recording();
    let histogram = recording.histogram(&Filter::new(), "text").unwrap();
    let tree = written(|out| CallTree::default().within(Some(80)).write(&recording, out));
    for (text, values) in [(tree, 3), (written(|out| histogram.write_table("text", 9, Some(80), out)), 1)] {
        assert!(text.lines().all(|line| line.chars().count() <= 80), "{text}");
        assert_eq!(text.matches("long").count(), 12 * values, "{text}");
    }
}

#[test]
fn code_is_named_in_every_way_that_a_probe_names_it() {
    let mut fixture = Fixture::new(Header::default());
    let probe = fixture.probe("tool:resolve");
    let functions = ["heap_alloc", "heap_alloc.constprop.0", "heap_alloc.cold", "heap_free", "mm::Heap<u8>::grow"];
    let mut rows =
        Vec::from_iter((1..).zip(functions).map(|(number, name)| fixture.site(probe, number << 8, name, Phase::Enter)));
    // An inlined copy has no symbol.
    let place = fixture.place(Place { symbol: "heap_free+0x4".into(), ..fixture::place(0x404, "unlink") });
    rows.push(Row { addr: VirtAddr(0x404), place, ..rows[3].clone() });
    (1..).zip(rows).for_each(|(id, row)| fixture.row(id, Row { details: vec![Detail::Id(id)], ..row }));
    let recording = fixture.finish();
    for (at, expected) in [
        ("heap_alloc", &[1, 2, 3][..]),
        ("heap_alloc.constprop.0", &[2]),
        (" heap_f* ", &[4, 6]),
        ("heap_free+*", &[4, 6]),
        ("heap_?ree + 4", &[6]),
        ("0X400+4", &[6]),
        ("unlink", &[6]),
        ("mm::Heap::grow", &[5]),
        ("heap_alloc..heap_alloc", &[1]),
        ("tool:resolve", &[1, 2, 3, 4, 5, 6]),
    ] {
        assert_eq!(fixture::seqs(&recording, &Filter::new().at(at)), expected, "{at}");
    }
    for (at, calls) in [("heap_alloc", 3), ("mm::Heap::grow", 1), ("0x508", 1), ("mm::*+*", 1)] {
        assert_eq!(CallTree::default().function(at).write(&recording, &mut Vec::new()).unwrap(), calls, "{at}");
    }
}

#[test]
fn a_line_within_a_block_names_that_block() {
    let mut fixture = Fixture::new(Header::default());
    let probe = fixture.blocks_probe("f");
    for addr in [16, 32, 16, 32] {
        let row = fixture.site(probe, addr, "f", Phase::Block);
        fixture.row(addr, row);
    }
    let blocks =
        [(16, [1, 2]), (32, [3, 4])].map(|(at, lines)| block(VirtAddr(at), "nop", Some("f.c"), &lines.map(Some)));
    fixture.graph(FunctionGraph { name: "f".into(), entry: VirtAddr(16), blocks: blocks.into() });
    let recording = fixture.finish();
    let addresses = recording.records(&Filter::new().at("f.c:4")).unwrap().map(|it| it.unwrap().addr());
    assert_eq!(Vec::from_iter(addresses), [VirtAddr(32); 2]);
    assert!(recording.count(&Filter::new().at("f.c:5")).is_err());
}
