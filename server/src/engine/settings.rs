//! Sending hosts their settings. They go ahead of any instruction on the same link, so none runs on older ones.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use drover_link::Link;
use drover_model::system::EventKind;
use drover_schema::Configuration;
use drover_schema::methods::Configure;

use super::state::Turn;
use crate::app::App;

#[derive(Clone)]
pub struct SentSettings {
    pub configuration: Arc<Configuration>,
    is_applied: Arc<AtomicBool>,
}

impl SentSettings {
    pub fn is_applied(&self) -> bool {
        self.is_applied.load(Ordering::Relaxed)
    }

    /// Live views hear once, when all the hosts have answered.
    pub fn send_all(app: &App, all: Vec<(Link, Self)>) {
        let send = |(link, sent): (Link, Self)| {
            let reply = link.call::<Configure>(&sent.configuration);
            tokio::spawn(async move { sent.is_applied.store(reply.await.is_ok(), Ordering::Relaxed) })
        };
        if !all.is_empty() {
            let (app, replies) = (app.clone(), futures_util::future::join_all(all.into_iter().map(send)));
            tokio::spawn(async move {
                replies.await;
                app.events.hint(EventKind::Config);
            });
        }
    }
}

impl Turn<'_> {
    /// Does nothing if the host is offline, or has been sent the settings of today.
    pub fn configure(&mut self, host_id: &str) {
        let as_of = Some((self.directory.version, self.hosts.generation));
        let is_stale =
            |host: &&crate::fleet::Host| host.link.as_ref().is_some_and(|link| link.settings_as_of != as_of);
        let Some(host) = self.hosts.by_id.get(host_id).filter(is_stale) else { return };
        let configuration = self.directory.stock.configuration(host);
        let link =
            self.hosts.by_id.get_mut(host_id).and_then(|host| host.link.as_mut()).expect("found above");
        link.settings_as_of = as_of;
        if link.settings.as_ref().is_none_or(|sent| *sent.configuration != configuration) {
            let sent = link
                .settings
                .insert(SentSettings { configuration: configuration.into(), is_applied: Arc::default() });
            self.changes.settings.push((link.link.clone(), sent.clone()));
        }
    }

    pub fn configure_all(&mut self) {
        let as_of = (self.directory.version, self.hosts.generation);
        if self.work.settings_as_of.replace(as_of) != Some(as_of) {
            self.hosts.by_id.keys().cloned().collect::<Vec<_>>().iter().for_each(|id| self.configure(id));
        }
    }
}
