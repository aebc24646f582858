//! An update of real agents to another build.

use drover_e2e::NEXT;

use crate::Bench;
use crate::report::{row, seconds};

pub fn agents(bench: &Bench) {
    let build = std::env::var_os("NEXT_AGENT").expect("`cargo xtask bench` makes the second build");
    for hosts in [5, 50] {
        let fleet = bench.fleet(hosts);
        let published = seconds(|| fleet.publish("agent", build.as_ref(), NEXT)).0;
        let (took, ended) = seconds(|| fleet.api.wait(&fleet.roll_out(NEXT, "*", &[])));
        assert_eq!(ended["counts"]["succeeded"], hosts, "{ended}");
        row(&format!("publishing; a rollout to {hosts} agents"), format!("{published:.2} s; {took:.2} s"));
    }
}
