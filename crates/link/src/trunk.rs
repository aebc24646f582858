//! Many links inside one, so that a scheduler needs one connection to the leader for all of its agents.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use drover_schema::methods::{Carry, Method, Open};
use drover_schema::{Carried, Opening};
use parking_lot::Mutex;
use tokio::sync::mpsc;

use crate::{Call, Calls, Link, LinkError};

/// The length that a frame starts with.
const PREFIX_BYTES: usize = 4;

struct Shared {
    link: Link,
    channels: Mutex<HashMap<i64, (Link, mpsc::Sender<Call>)>>,
    opened: AtomicI64,
}

/// Only one end of a trunk may open channels.
#[derive(Clone)]
pub struct Trunk(Arc<Shared>);

/// What comes over a trunk. Its channels move only while this is read, and close when it is dropped.
pub struct Arrivals {
    trunk: Trunk,
    calls: Calls,
}

pub enum Arrival {
    Channel(Opening, Link, Calls),
    /// A call on the trunk itself.
    Call(Call),
}

pub(crate) struct Carrier {
    trunk: Trunk,
    channel: i64,
}

impl Carrier {
    pub fn carry(&self, mut frame: Vec<u8>) {
        frame.drain(..PREFIX_BYTES);
        self.trunk.link().notify::<Carry>(&Carried {
            channel: self.channel,
            frame: Some(frame),
            reason: None,
        });
    }

    pub fn close(&self, reason: &str) {
        if self.trunk.0.channels.lock().remove(&self.channel).is_some() {
            self.trunk.link().notify::<Carry>(&Carried {
                channel: self.channel,
                frame: None,
                reason: Some(reason.into()),
            });
        }
    }
}

impl Trunk {
    pub fn over(link: Link, calls: Calls) -> (Self, Arrivals) {
        let trunk = Self(Arc::new(Shared { link, channels: Mutex::default(), opened: AtomicI64::new(0) }));
        (trunk.clone(), Arrivals { trunk, calls })
    }

    pub fn link(&self) -> &Link {
        &self.0.link
    }

    /// The channel's number is filled in here.
    pub fn open(&self, opening: Opening) -> (Link, Calls) {
        let channel = self.0.opened.fetch_add(1, Ordering::Relaxed);
        let ends = self.add(channel);
        self.link().notify::<Open>(&Opening { channel, ..opening });
        ends
    }

    fn add(&self, channel: i64) -> (Link, Calls) {
        let (link, sender, calls) = Link::new(0, Some(Carrier { trunk: self.clone(), channel }));
        self.0.channels.lock().insert(channel, (link.clone(), sender));
        if self.link().is_closed() {
            link.close(&self.link().why_closed().to_string());
        }
        (link, calls)
    }
}

impl Arrivals {
    pub async fn next(&mut self) -> Result<Arrival, LinkError> {
        loop {
            let mut call = self.calls.next().await?;
            match call.method() {
                Carry::NAME => self.deliver(call.argument::<Carry>()?).await,
                Open::NAME => {
                    let opening = call.argument::<Open>()?;
                    let (link, calls) = self.trunk.add(opening.channel);
                    return Ok(Arrival::Channel(opening, link, calls));
                }
                _ => return Ok(Arrival::Call(call)),
            }
        }
    }

    async fn deliver(&self, Carried { channel, frame, reason }: Carried) {
        let Some(frame) = frame else {
            let closed = self.trunk.0.channels.lock().remove(&channel);
            return closed
                .into_iter()
                .for_each(|(link, _)| link.close(reason.as_deref().unwrap_or_default()));
        };
        let Some((link, sender)) = self.trunk.0.channels.lock().get(&channel).cloned() else { return };
        link.hear();
        if let Err(error) = link.take(frame, &sender).await {
            link.close(&error.to_string());
        }
    }
}

impl Drop for Arrivals {
    fn drop(&mut self) {
        self.trunk.link().close("this side closed the connection");
        let reason = format!("the link between schedulers closed: {}", self.trunk.link().why_closed());
        let channels = std::mem::take(&mut *self.trunk.0.channels.lock());
        channels.into_values().for_each(|(link, _)| link.close(&reason));
    }
}

#[cfg(test)]
mod tests {
    use drover_schema::methods::Probe;

    use super::*;
    use crate::Options;

    fn pair() -> ((Link, Calls), (Link, Calls)) {
        let (near, far) = tokio::io::duplex(64);
        (Link::start(near, Options::LOCAL), Link::start(far, Options::LOCAL))
    }

    #[tokio::test]
    async fn a_relayed_call_is_answered_on_its_own_channel_and_a_trunk_takes_its_channels_with_it() {
        let (near, far) = pair();
        let ((near, mut near_arrivals), (_, mut far_arrivals)) =
            (Trunk::over(near.0, near.1), Trunk::over(far.0, far.1));
        tokio::spawn(async move { near_arrivals.next().await.is_ok() });
        let far_end = tokio::spawn(async move {
            while let Ok(Arrival::Channel(opening, _, mut calls)) = far_arrivals.next().await {
                tokio::spawn(async move {
                    while let Ok(call) = calls.next().await {
                        call.reply::<Probe>(opening.address.as_ref().unwrap());
                    }
                });
            }
        });
        let open = |address: &str| near.open(Opening { address: Some(address.into()), ..Opening::default() });
        let ((one, mut from_one), (two, _from_two)) = (open("one"), open("two"));
        assert_eq!(one.call::<Probe>(&String::new()).await.unwrap(), "one");

        let ((agent, _keep), (_, mut from_agent)) = pair();
        for (channel, answer) in [(&two, "two"), (&one, "one")] {
            let reply = agent.call::<Probe>(&String::new());
            channel.relay(from_agent.next().await.unwrap());
            assert_eq!(reply.await.unwrap(), answer);
        }

        far_end.abort();
        assert!(from_one.next().await.err().unwrap().to_string().contains("between schedulers"));
        assert!(two.is_closed() && open("late").0.is_closed());
    }
}
