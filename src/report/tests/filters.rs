use fastrand::Rng;

use crate::recording::fixture::{Fixture, account, copy, json_lines, seqs};
use crate::recording::{Header, Phase, Recording, Row};
use crate::report::Filter;
use crate::value::{FaultKind, Value};

const SITES: [(&str, &str, u64, Phase); 4] = [
    ("heap-alloc", "alloc", 0x1000, Phase::Before),
    ("heap-free", "free", 0x1010, Phase::After),
    ("net", "send", 0x2000, Phase::Before),
    ("disk", "write", 0xffff_ffff_8000_0000, Phase::Block),
];

/// A record as the reference sees it.
#[derive(Clone, Copy)]
struct Plain {
    seq: u64,
    time_ns: u64,
    vcpu: u32,
    site: usize,
    addr: u64,
    rdi: Option<u64>,
}

/// Runs of like records in short segments, so that summaries decide often.
fn random_recording(random: &mut Rng) -> (Recording, Vec<Plain>) {
    let mut fixture = Fixture::new(Header::default());
    let rows = SITES.map(|(probe, function, addr, phase)| {
        let probe = fixture.probe(probe);
        fixture.site(probe, addr, function, phase)
    });
    let (field, mut plain) = (fixture.field("u64[rdi + 8]"), Vec::new());
    let (mut time_ns, mut vcpu, mut site) = (0, 0, 0);
    for seq in 1..=100 {
        time_ns += random.u64(..3);
        vcpu = if random.u8(..4) == 0 { [0, 1, 2, 63][random.usize(..4)] } else { vcpu };
        site = if random.u8(..4) == 0 { random.usize(..SITES.len()) } else { site };
        let (addr, rdi) = (rows[site].addr + random.u64(..20), random.bool().then(|| random.u64(..10)));
        let value = rdi.map(Value::Unsigned).or(random.bool().then(|| FaultKind::NotMapped.at(8).into()));
        let values = value.map(|value| (field, value)).into_iter().collect();
        fixture.row(time_ns, Row { vcpu, addr, values, ..rows[site].clone() });
        plain.push(Plain { seq, time_ns, vcpu, site, addr: addr.0, rdi });
        if random.u8(..5) == 0 {
            fixture.end_segment();
        }
    }
    (fixture.finish(), plain)
}

type Reference = Box<dyn Fn(&Plain) -> bool>;

fn add_random_test(filter: Filter, random: &mut Rng) -> (Filter, Reference) {
    let (a, b, small) = (random.u64(..105), random.u64(..105), random.u64(..10));
    let (probe, function, addr, phase) = SITES[random.usize(..SITES.len())];
    let vcpu = [0, 1, 2, 63][random.usize(..4)];
    match random.u8(..15) {
        0 => (filter.seq(a..=b), Box::new(move |it| a <= it.seq && it.seq <= b)),
        1 => (filter.seq(..a), Box::new(move |it| it.seq < a)),
        2 => (filter.time_ns(a..), Box::new(move |it| it.time_ns >= a)),
        3 => (filter.time_ns(a..=b), Box::new(move |it| a <= it.time_ns && it.time_ns <= b)),
        4 => (filter.addr(addr..=addr + a), Box::new(move |it| addr <= it.addr && it.addr <= addr + a)),
        5 => (filter.at(function), Box::new(move |it| addr <= it.addr && it.addr < addr + 16)),
        6 => (
            filter.at(format!("alloc+{small}..{function}")),
            Box::new(move |it| (0x1000 + small..addr + 16).contains(&it.addr)),
        ),
        7 => (filter.vcpu(vcpu..=vcpu), Box::new(move |it| it.vcpu == vcpu)),
        8 => (filter.vcpu(vcpu..), Box::new(move |it| it.vcpu >= vcpu)),
        9 => (filter.probe(probe), Box::new(move |it| SITES[it.site].0 == probe)),
        10 => (filter.probe("h?ap-*"), Box::new(|it| it.site < 2)),
        11 => (filter.phase(phase), Box::new(move |it| SITES[it.site].3 == phase)),
        12 => (
            filter.condition(format!("u64[RDI+8] != {small}")),
            Box::new(move |it| it.rdi.is_some_and(|rdi| rdi != small)),
        ),
        13 => (
            filter.condition(format!("u64[rdi + 8] * 2 > {small} || addr >= {function}")),
            Box::new(move |it| it.rdi.is_some_and(|rdi| rdi * 2 > small) || it.addr >= addr),
        ),
        _ => (
            filter.condition(format!("probe == \"{probe}\" && seq % 2")),
            Box::new(move |it| SITES[it.site].0 == probe && it.seq % 2 == 1),
        ),
    }
}

#[test]
fn filters_agree_with_a_naive_reference() {
    for seed in 0..40 {
        let mut random = Rng::with_seed(seed);
        let (recording, plain) = random_recording(&mut random);
        for _ in 0..50 {
            let (any, invert, mut filter, mut tests) = (random.bool(), random.bool(), Filter::new(), Vec::new());
            for _ in 0..random.u8(..4) {
                let (longer, test) = add_random_test(filter, &mut random);
                filter = longer;
                tests.push(test);
            }
            filter = if any { filter.any() } else { filter };
            filter = if invert { filter.invert() } else { filter };
            let passes = |it: &&Plain| {
                let passed = tests.iter().filter(|test| test(it)).count();
                (passed == tests.len() || any && passed > 0) != invert
            };
            let expected: Vec<_> = plain.iter().filter(passes).map(|it| it.seq).collect();
            assert_eq!(seqs(&recording, &filter), expected, "{filter:?}");
            assert_eq!(recording.count(&filter).unwrap(), expected.len() as u64);
        }
    }
}

#[test]
fn a_filtered_export_is_a_recording_that_accounts_for_the_rest() {
    let (recording, plain) = random_recording(&mut Rng::with_seed(7));
    let (first, second) = (Filter::new().vcpu(..2), Filter::new().seq(30..));
    let twice = copy(&copy(&recording, &first), &second);
    assert_eq!(json_lines(&twice, &Filter::new()), json_lines(&recording, &first.seq(30..)));
    assert!(twice.is_complete() && twice.end() == recording.end());
    for (site, (probe, ..)) in SITES.iter().enumerate() {
        let own = plain.iter().filter(|it| it.site == site);
        let (hits, kept) = (own.clone().count() as u64, own.filter(|it| it.vcpu < 2 && it.seq >= 30).count() as u64);
        assert_eq!(account(&twice, probe), [hits, kept, hits - kept, 0, 0]);
    }
}

#[test]
fn a_wrong_name_gets_the_nearest_right_one() {
    let (recording, _) = random_recording(&mut Rng::with_seed(0));
    for (filter, nearest) in [
        (Filter::new().probe("heap-fre"), "`heap-free`?"),
        (Filter::new().at("aloc..free"), "`alloc`?"),
        (Filter::new().condition("vpcu == 1"), "`vcpu`?"),
        (Filter::new().condition("u64[rdi + 9] == 1"), "`u64[rdi + 8]`?"),
    ] {
        let error = recording.count(&filter).unwrap_err().to_string();
        assert!(error.ends_with(nearest), "{error}");
    }
}
