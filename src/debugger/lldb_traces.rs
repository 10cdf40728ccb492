//! The `jLLDBTrace` packets behind LLDB's `thread trace` and `process trace`, with a trace per thread.

use serde::Deserialize;
use serde_json::json;

use super::framing;
use super::history::History;
use crate::error::{Context, Result, bail};
use crate::text;

const TECHNOLOGY: &str = "intel-pt";
/// LLDB decodes only for a CPU that it knows, and these packets have none of this one's errata.
const CPU_INFO: &str = "processor\t: 0\nvendor_id\t: GenuineIntel\ncpu family\t: 6\nmodel\t\t: 79\nstepping\t: 1\n";
const DEFAULT_SIZE: u64 = 4096;

/// The fields of all requests.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Request {
    r#type: String,
    /// Without them, the request is for the whole process.
    tids: Option<Vec<u32>>,
    ipt_trace_size: Option<u64>,
    per_cpu_tracing: Option<bool>,
    kind: Option<String>,
    tid: Option<u32>,
}

pub(super) fn answer(packet: &str, history: &mut History<'_>) -> Vec<u8> {
    let (name, arguments) = packet.split_once(':').unwrap_or((packet, ""));
    match carry_out(name.trim_start_matches("jLLDBTrace"), arguments, history) {
        Ok(reply) => framing::escape(&reply),
        Err(error) => format!("E01;{}", text::hex(error.to_string().as_bytes())).into(),
    }
}

fn carry_out(name: &str, arguments: &str, history: &mut History<'_>) -> Result<Vec<u8>> {
    if name == "Supported" {
        return Ok(json!({"name": TECHNOLOGY, "description": "The guest's branch trace"}).to_string().into());
    }
    let request: Request =
        serde_json::from_slice(&framing::unescape(arguments.as_bytes())).context("the request is malformed")?;
    let vcpu_of = |thread: u32| thread.wrapping_sub(1);
    let chosen = request.tids.map(|threads| Vec::from_iter(threads.into_iter().map(vcpu_of)));
    match (name, request.kind.as_deref(), request.tid) {
        _ if request.r#type != TECHNOLOGY => bail!("the only kind of trace is {TECHNOLOGY}"),
        _ if request.per_cpu_tracing == Some(true) => {
            bail!("each thread is a CPU already; leave out --per-cpu-tracing")
        }
        ("Start", ..) => {
            let traced = history.traced();
            let the_rest =
                || (0..history.vcpus()).filter(|vcpu| history.can_trace(*vcpu) && !traced.contains(vcpu)).collect();
            let blocks = request.ipt_trace_size.unwrap_or(DEFAULT_SIZE);
            chosen.unwrap_or_else(the_rest).into_iter().try_for_each(|vcpu| history.start(vcpu, blocks))?;
        }
        ("Stop", ..) => {
            let outcomes =
                Vec::from_iter(chosen.unwrap_or(history.traced()).into_iter().map(|vcpu| history.stop(vcpu)));
            outcomes.into_iter().collect::<Result<()>>()?;
        }
        ("GetState", ..) => return state(history),
        ("GetBinaryData", Some("procfsCpuInfo"), _) => return Ok(CPU_INFO.into()),
        ("GetBinaryData", Some("iptTrace"), Some(thread)) => return Ok(history.read(vcpu_of(thread))?.packets()),
        _ => bail!("there is no such request or data"),
    }
    Ok(b"OK".into())
}

fn state(history: &mut History<'_>) -> Result<Vec<u8>> {
    let data = |kind, size| json!([{"kind": kind, "size": size}]);
    let traced = history.traced();
    let thread =
        |vcpu| Ok(json!({"tid": vcpu + 1, "binaryData": data("iptTrace", history.read(vcpu)?.packets().len())}));
    let threads = traced.into_iter().map(thread).collect::<Result<Vec<_>>>()?;
    let of_process = data("procfsCpuInfo", CPU_INFO.len());
    let state = json!({"tracedThreads": threads, "processBinaryData": of_process, "usingCgroupFiltering": false});
    Ok(state.to_string().into())
}
