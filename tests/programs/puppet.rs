//! Trains as it is told on stdin, a line at a time, and answers each line. `puppet.py` is its twin.
#![allow(unsafe_code, reason = "it forks, crashes and handles signals")]

use std::ffi::c_int;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use anyhow::{Result, bail};
use tch::nn::{self, Module, VarStore};
use tch::{Device, Kind, Tensor};
use traintape::{Optimizer, Recorder};
use traintape_samples::weights_hash;

struct Run {
    store: VarStore,
    recorder: Option<Recorder>,
    model: nn::Sequential,
    optimizer: Optimizer,
}

impl Run {
    fn new(start: impl FnOnce(&VarStore) -> Result<Recorder>) -> Result<Self> {
        tch::manual_seed(0);
        let store = VarStore::new(Device::Cpu);
        let recorder = start(&store)?;
        let linear = |name, from, to| recorder.layer(name, nn::linear(store.root() / name, from, to, <_>::default()));
        let model = nn::seq().add(linear("hidden", 8, 16)).add_fn(Tensor::tanh).add(linear("head", 16, 2));
        let optimizer = recorder.optimizer(nn::Sgd::default(), &store, 0.1)?;
        Ok(Self { store, recorder: Some(recorder), model, optimizer })
    }

    fn backward(&mut self) {
        let inputs = Tensor::randn([16, 8], (Kind::Float, Device::Cpu));
        let labels = inputs.select(1, 0).gt(0.0).to_kind(Kind::Int64);
        self.recorder.iter().for_each(|recorder| recorder.batch(&[&inputs], &[&labels]));
        self.optimizer.zero_grad();
        self.optimizer.backward(&self.model.forward(&inputs).cross_entropy_for_logits(&labels));
    }

    fn train(&mut self, steps: u64) {
        for _ in 0..steps {
            self.backward();
            self.optimizer.step();
        }
    }

    fn fork(&mut self, ending: &str) -> i32 {
        let mut status = 0;
        match unsafe { libc::fork() } {
            0 if ending == "signal" => _ = unsafe { libc::raise(libc::SIGTERM) },
            0 => {
                self.recorder = None;
                std::process::exit(0);
            }
            child => _ = unsafe { libc::waitpid(child, &mut status, 0) },
        }
        if libc::WIFSIGNALED(status) { -libc::WTERMSIG(status) } else { libc::WEXITSTATUS(status) }
    }
}

fn record(store: &VarStore, path: &str, options: &[&str]) -> Result<Recorder> {
    let mut builder = Recorder::builder().close_on_signals(true);
    for (name, value) in options.iter().filter_map(|option| option.split_once('=')) {
        builder = match name {
            "every" => builder.every(value.parse()?),
            "max_size" => builder.max_size(value.parse()?),
            "start_step" => builder.start_step(value.parse()?),
            "close_on_signals" => builder.close_on_signals(value == "1"),
            _ => bail!("no option {name}"),
        };
    }
    Ok(builder.start(store, path)?)
}

static EARLIER_HANDLER: AtomicUsize = AtomicUsize::new(0);

/// Passes the signal on to the handler before it, as the crate `signal-hook` does.
extern "C" fn handler(signal: c_int) {
    let earlier = EARLIER_HANDLER.load(SeqCst);
    if earlier != libc::SIG_DFL {
        unsafe { std::mem::transmute::<usize, extern "C" fn(c_int)>(earlier)(signal) };
    }
    unsafe { libc::write(1, c"handled\n".as_ptr().cast(), 8) };
}

fn limit(size: u64) -> libc::rlimit {
    libc::rlimit { rlim_cur: size, rlim_max: size }
}

fn main() -> Result<()> {
    tch::set_num_threads(1);
    unsafe { libc::signal(libc::SIGINT, libc::SIG_DFL) };
    let mut run = Run::new(|_| Ok(Recorder::off()))?;
    println!("{}", std::process::id());
    for line in std::io::stdin().lines() {
        let mut answer = "done".to_owned();
        match line?.split(' ').collect::<Vec<_>>()[..] {
            ["record", path, ref options @ ..] => match Run::new(|store| record(store, path, options)) {
                Ok(started) => {
                    run = started;
                    answer = run.recorder.as_ref().and_then(Recorder::path).unwrap().display().to_string();
                }
                Err(error) => answer = error.to_string(),
            },
            ["id"] => answer = run.recorder.as_ref().and_then(Recorder::run_id).unwrap().into(),
            ["backward"] => run.backward(),
            ["train", steps] => run.train(steps.parse()?),
            ["spin"] => {
                println!("spinning");
                run.train(1_000_000);
            }
            ["spoil"] => {
                run.backward();
                _ = run.store.variables()["head.bias"].grad().get(0).fill_(f64::NAN);
                run.optimizer.step();
            }
            ["weights"] => answer = weights_hash(&run.store)?.to_string(),
            ["close"] => run.recorder = None,
            ["fail"] => _ = run.model.forward(&Tensor::ones([1, 3], (Kind::Float, Device::Cpu))),
            ["exit", status] => std::process::exit(status.parse()?),
            ["segfault"] => {
                unsafe { libc::setrlimit(libc::RLIMIT_CORE, &limit(0)) };
                unsafe { std::ptr::without_provenance_mut::<u8>(8).write_volatile(0) }
            }
            ["limit", size] => _ = unsafe { libc::setrlimit(libc::RLIMIT_FSIZE, &limit(size.parse()?)) },
            ["handle"] => {
                let own = handler as extern "C" fn(c_int) as usize;
                EARLIER_HANDLER.store(unsafe { libc::signal(libc::SIGTERM, own) }, SeqCst);
            }
            ["ignore"] => _ = unsafe { libc::signal(libc::SIGTERM, libc::SIG_IGN) },
            ["fork", ending] => answer = run.fork(ending).to_string(),
            ["return"] => break,
            ref other => bail!("no command {other:?}"),
        }
        println!("{answer}");
    }
    Ok(())
}
