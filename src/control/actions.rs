//! What each request does. One that is refused has changed nothing.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use super::{ModuleStatus, ProbeStatus, Reply, Request, Status};
use crate::config::{Config, DEFAULT_MODULE, Module};
use crate::error::{Error, Result, bail};
use crate::recording::Account;
use crate::report::{Filter, Format};
use crate::sync::lock;
use crate::tracer::{ModuleHandle, Tracer};
use crate::{files, text};

pub(crate) struct Actions {
    tracer: Arc<Tracer>,
    /// The files that no snapshot or core may replace.
    inputs: Vec<PathBuf>,
    /// Changes to the guest take turns.
    turn: Mutex<()>,
}

impl Actions {
    pub fn new(tracer: Arc<Tracer>, inputs: Vec<PathBuf>) -> Self {
        Self { tracer, inputs, turn: Mutex::default() }
    }

    pub fn carry_out(&self, request: Request) -> Result<Reply> {
        let tracer = &self.tracer;
        let changes = !matches!(request, Request::Status | Request::Snapshot { .. } | Request::Stop);
        let _turn = changes.then(|| lock(&self.turn));
        if changes && tracer.has_ended() {
            bail!("the guest has ended");
        }
        Ok(Reply::Done(match request {
            Request::Status => return self.status().map(Reply::Status),
            Request::Pause => {
                tracer.pause();
                "the guest is paused".into()
            }
            Request::Resume => {
                tracer.resume();
                "the guest is running".into()
            }
            Request::Add { path, text, module, replace } => {
                self.add(Config::parse(&text, path)?.modules, &module, replace)?
            }
            Request::Probe { flags, module, replace } => self.add(
                vec![Module { probes: flags.into_probes()?, ..Module::new(DEFAULT_MODULE) }],
                &module,
                replace,
            )?,
            Request::Remove { module } => {
                self.module(&module)?.remove().map(|()| format!("`{module}` is removed; its records stay"))?
            }
            Request::Enable { module } => self.module(&module)?.enable().map(|()| format!("`{module}` is enabled"))?,
            Request::Disable { module } => {
                self.module(&module)?.disable().map(|()| format!("`{module}` is disabled"))?
            }
            Request::Clear { module } => {
                self.module(&module)?.clear();
                format!("the records of `{module}` are evicted")
            }
            Request::Flow { on, vcpu } => {
                tracer.switch_flow(vcpu, on)?;
                format!("the branch trace is {}", if on { "started" } else { "stopped" })
            }
            Request::Marker { text } => {
                tracer.marker(&text);
                "the marker is recorded".into()
            }
            Request::Snapshot { path } => self.snapshot(&path)?,
            Request::Core { path } => self.core(&path)?,
            Request::Stop => {
                tracer.stop();
                "the run is ending".into()
            }
        }))
    }

    fn module(&self, name: &str) -> Result<ModuleHandle> {
        self.tracer.module(name).ok_or_else(|| {
            let modules = self.tracer.modules();
            Error::new(format!("unknown module `{name}`{}", text::suggestion(name, modules.iter().map(|it| it.name()))))
        })
    }

    fn add(&self, mut modules: Vec<Module>, default_name: &str, replace: bool) -> Result<String> {
        modules.retain(|module| !module.probes.is_empty());
        for module in modules.iter_mut().filter(|module| module.name == DEFAULT_MODULE) {
            module.name = default_name.into();
        }
        if modules.is_empty() {
            bail!("the file has no probe; write one under [[probe]]");
        }
        let replaced = Vec::from_iter(modules.iter().filter_map(|module| self.tracer.module(&module.name)));
        if let Some(taken) = replaced.first().filter(|_| !replace) {
            bail!("there is a module called `{}` already; choose another name, or replace it", taken.name());
        } else if replace && replaced.is_empty() {
            self.module(&modules[0].name)?;
        }
        self.tracer.add_modules(&modules, &replaced)?;
        let added =
            modules.iter().map(|it| format!("`{}` with {}", it.name, text::count(it.probes.len() as u64, "probe")));
        Ok(format!(
            "{} the module {}",
            if replace { "replaced" } else { "added" },
            Vec::from_iter(added).join(", and ")
        ))
    }

    fn snapshot(&self, path: &Path) -> Result<String> {
        self.inputs.iter().try_for_each(|input| files::keep_input(input, path))?;
        if path.metadata().is_ok_and(|file| !file.is_file()) {
            bail!("cannot write {}: it is not a regular file", path.display());
        }
        let format = if path.extension().is_some() { Format::of_path(path)? } else { Format::Gflow };
        let records = self.tracer.snapshot()?.export(&Filter::new(), format, path)?;
        Ok(format!("wrote {} to {}", text::count(records, "record"), path.display()))
    }

    fn core(&self, path: &Path) -> Result<String> {
        self.inputs.iter().try_for_each(|input| files::keep_input(input, path))?;
        // Requests are answered from just before the run starts.
        while !self.tracer.has_started() {
            std::thread::yield_now();
        }
        self.tracer.write_core(path).map(|()| format!("wrote a core to {}", path.display()))
    }

    fn status(&self) -> Result<Status> {
        let (recording, mut probes) = (self.tracer.snapshot()?, FxHashMap::<_, Vec<_>>::default());
        for account in recording.accounts() {
            let Account { sites, armed, hits, recorded, filtered, evicted, dropped, .. } = *account;
            let name = account.name.clone();
            let status = ProbeStatus { name, sites, armed, hits, recorded, filtered, evicted, dropped };
            probes.entry(recording.catalog.probes[&account.probe].module_id).or_default().push(status);
        }
        let modules = self.tracer.modules().into_iter().map(|module| ModuleStatus {
            name: module.name().into(),
            enabled: module.is_enabled(),
            probes: probes.remove(&module.id()).unwrap_or_default(),
        });
        let (paused, stopped) = (self.tracer.is_paused(), self.tracer.session().stops.is_guest_stopped());
        Ok(Status { paused, stopped, records: recording.record_count(), modules: modules.collect() })
    }
}
