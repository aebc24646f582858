//! `cargo xtask demo --cluster`: three schedulers on PostgreSQL and ZooKeeper, with real agents, until Ctrl-C.

use drover_e2e::{Fleet, binary};
use nix::sys::signal::{SigSet, Signal};

fn main() -> nix::Result<()> {
    let mut fleet = Fleet::cluster(6);
    fleet.await_registered();
    let log = fleet.member(1).log();
    let link = log.split_whitespace().find(|word| word.contains("/sign-in#")).unwrap_or_default();
    println!(
        "\nDrover is running with 6 hosts. They are all this machine, so commands really run here, as you.\n"
    );
    for number in fleet.members() {
        let scheduler = fleet.member(number);
        println!("  a scheduler at {}, process {}", scheduler.url, scheduler.pid());
    }
    println!("  ZooKeeper at {}", fleet.zookeeper().servers());
    let (url, token, drover) =
        (fleet.api.url.clone(), fleet.member(1).data.join("admin.token"), binary("drover"));
    let (token, drover) = (token.display(), drover.display());
    println!(
        "\nIn a browser (the link works once):\n  {link}\n\nIn another terminal:\n  export DROVER_URL={url} DROVER_TOKEN=$(cat {token})\n  \
        {drover} schedulers\n  {drover} run '*' -- uname -a\n\nKill the leader's process to see another take over. Ctrl-C stops it all."
    );
    // Only now, since a child would inherit the mask.
    let stops = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM]);
    stops.thread_block().and_then(|()| stops.wait()).map(drop)
}
