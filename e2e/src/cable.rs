//! A TCP connection that a test can pull out.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, Weak};
use std::thread::{sleep, spawn};
use std::time::Duration;

use crate::free_port;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flow {
    Open,
    /// Nothing passes, and neither end is told.
    Stalled,
    /// Connections are closed.
    Cut,
}

/// A proxy on loopback.
pub struct Cable {
    pub address: String,
    state: Arc<Mutex<(Flow, Vec<Weak<TcpStream>>)>>,
}

impl Cable {
    pub fn to(target: &str) -> Self {
        let cable = Self {
            address: format!("127.0.0.1:{}", free_port()),
            state: Arc::new(Mutex::new((Flow::Open, Vec::new()))),
        };
        let listener = TcpListener::bind(&cable.address).expect("the port is free");
        let (target, state) = (target.to_owned(), Arc::downgrade(&cable.state));
        spawn(move || {
            for near in listener.incoming().flatten() {
                let Some(state) = state.upgrade() else { return };
                let mut locked = state.lock().expect("no holder panics");
                let Some(far) = (locked.0 != Flow::Cut).then(|| TcpStream::connect(&target).ok()).flatten()
                else {
                    continue;
                };
                let [near, far] = [near, far].map(Arc::new);
                locked.1.retain(|stream| stream.strong_count() > 0);
                locked.1.extend([&near, &far].map(Arc::downgrade));
                for (from, to) in [(near.clone(), far.clone()), (far, near)] {
                    let state = state.clone();
                    spawn(move || {
                        pump(&from, &to, || state.lock().expect("no holder panics").0 == Flow::Stalled)
                    });
                }
            }
        });
        cable
    }

    pub fn set(&self, flow: Flow) {
        let mut state = self.state.lock().expect("no holder panics");
        state.0 = flow;
        if flow == Flow::Cut {
            state.1.iter().filter_map(Weak::upgrade).for_each(|stream| _ = stream.shutdown(Shutdown::Both));
        }
    }
}

fn pump(mut from: &TcpStream, mut to: &TcpStream, is_stalled: impl Fn() -> bool) {
    let (mut buffer, _) = ([0; 16 << 10], to.set_nodelay(true));
    loop {
        let count = from.read(&mut buffer).unwrap_or_default();
        while is_stalled() {
            sleep(Duration::from_millis(20));
        }
        if count == 0 || to.write_all(&buffer[..count]).is_err() {
            let _ = to.shutdown(Shutdown::Both);
            return;
        }
    }
}

impl Drop for Cable {
    fn drop(&mut self) {
        self.set(Flow::Cut);
    }
}
