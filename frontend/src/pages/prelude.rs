//! What nearly every page uses.

pub use drover_model::access::Permission;
pub use drover_model::names::{count, shorten, some_of};
pub use drover_model::{Error, Result};
pub use leptos::prelude::{
    Effect, Get, GetUntracked, GetValue, Memo, RwSignal, Set, StoredValue, Update, With, WithValue,
};

pub(crate) use crate::address::{self, param};
pub(crate) use crate::api::{self, call, call_then};
pub(crate) use crate::live::{self, Remote, load, load_if};
pub(crate) use crate::session::{self, lacks, lacks_all};
pub use crate::ui::controls::{Tab, asking, copy};
pub use crate::ui::form::{Attempt, form, grid, joined, new_name, pair_texts};
pub use crate::ui::screens::{empty, no_matches};
pub use crate::ui::*;

/// What a list that is read whole asks for.
pub const ALL: Option<u32> = Some(1000);

/// A parameter of the address as one of the API's words.
pub fn word<T: std::str::FromStr>(param: Memo<Option<String>>) -> Option<T> {
    param.get()?.parse().ok()
}

pub fn host_link(name: &str) -> View {
    link(&format!("/hosts/{name}"), name)
}

pub fn panel(body: impl Part) -> View {
    block("card", parts![body])
}
