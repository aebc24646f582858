//! The use cases. Each takes the caller, checks access, and writes its audit entry with its change.
//! Every interface reaches them through the catalogue here, which also records refusals.

mod approvals;
mod audit;
mod backup;
pub mod console;
mod cron_import;
mod cron_views;
mod crons;
pub mod definitions;
mod drafts;
pub mod enrolment;
pub mod files;
mod gate;
mod grants;
mod guards;
mod host_configs;
pub mod hosts;
mod job_views;
mod jobs;
mod join_tokens;
pub mod lookups;
mod modules;
mod once;
mod output;
mod overview;
pub mod passwords;
mod queue_views;
mod queues;
mod refusals;
mod releases;
mod rollouts;
mod schedulers;
mod secrets;
pub mod sessions;
pub mod sso;
pub mod system;
mod tokens;
mod users;
mod webhooks;

use std::sync::LazyLock;

pub use gate::{Answer, Catalogue, Endpoint, Output, Venue};
pub use guards::Guards;

pub static CATALOGUE: LazyLock<Catalogue> = LazyLock::new(|| {
    let mut catalogue = Catalogue::default();
    catalogue
        .section("Sessions")
        .public(sessions::methods)
        .at(Venue::Always)
        .public(sessions::sign_in)
        .call(sessions::sign_out)
        .call(sessions::me)
        .at(Venue::Always);
    catalogue.call(users::change_password);
    catalogue
        .section("Hosts")
        .call(hosts::list)
        .call(overview::host_index)
        .call(hosts::get)
        .call(hosts::update)
        .call(hosts::revoke)
        .call(hosts::accept);
    catalogue
        .call(hosts::remove)
        .call(join_tokens::create)
        .at(Venue::Anywhere)
        .call(join_tokens::list)
        .call(join_tokens::revoke)
        .call(join_tokens::installer)
        .at(Venue::Anywhere);
    catalogue
        .section("Jobs")
        .call(jobs::create)
        .call(jobs::preview)
        .call(job_views::list)
        .call(job_views::get);
    catalogue
        .call(overview::activity)
        .call(overview::outcomes)
        .call(job_views::executions)
        .call(output::get)
        .stream(output::follow);
    catalogue.call(jobs::cancel).call(jobs::pause).call(jobs::resume).call(jobs::retry);
    catalogue
        .section("Queues")
        .call(queues::create)
        .call(definitions::check)
        .call(queue_views::list)
        .call(queue_views::get);
    catalogue
        .call(queues::stop)
        .call(queues::resume)
        .call(queues::confirm)
        .call(drafts::create)
        .call(drafts::submit);
    catalogue
        .call(definitions::save)
        .call(definitions::list)
        .call(definitions::get)
        .call(definitions::remove);
    catalogue
        .section("Crons")
        .call(crons::create)
        .call(cron_views::list)
        .call(cron_views::get)
        .call(crons::update);
    catalogue
        .call(crons::remove)
        .call(crons::run)
        .call(cron_views::runs)
        .call(cron_views::hosts)
        .call(cron_views::preview);
    catalogue.call(cron_import::crontabs).call(cron_import::import);
    catalogue
        .section("Modules")
        .call(modules::publish)
        .call(modules::list)
        .call(modules::get)
        .call(modules::versions);
    catalogue.call(modules::activate).call(modules::set_tasker).call(modules::records);
    catalogue
        .section("Files")
        .call(files::upload)
        .at(Venue::Anywhere)
        .call(files::get)
        .stream(files::download);
    catalogue.section("Secrets").call(secrets::set).call(secrets::list).call(secrets::remove);
    catalogue
        .section("Host settings")
        .call(host_configs::list)
        .call(host_configs::set)
        .call(host_configs::applied);
    catalogue
        .section("Approvals")
        .call(approvals::approve)
        .call(approvals::reject)
        .call(queues::approve)
        .call(crons::approve);
    catalogue.call(approvals::list_rules).call(approvals::set_rule).call(approvals::remove_rule);
    catalogue
        .section("Access")
        .call(users::create)
        .call(users::list)
        .call(users::update)
        .call(users::remove)
        .call(users::groups);
    catalogue.call(tokens::create).call(tokens::list).call(tokens::revoke);
    catalogue.call(grants::list_roles).call(grants::set_role).call(grants::remove_role);
    catalogue.call(grants::create).call(grants::list).call(grants::remove);
    catalogue
        .section("Audit")
        .call(audit::list)
        .stream(audit::export)
        .call(audit::key)
        .call(audit::checkpoint)
        .call(audit::verify);
    catalogue.unlisted(lookups::hosts).unlisted(lookups::jobs);
    catalogue
        .section("Cluster")
        .call(schedulers::list)
        .at(Venue::Always)
        .call(schedulers::cluster)
        .at(Venue::Always);
    catalogue.call(schedulers::update).at(Venue::Anywhere);
    catalogue
        .section("Releases")
        .call(releases::keys)
        .call(releases::add_key)
        .call(releases::publish)
        .call(releases::list);
    catalogue
        .call(releases::remove)
        .call(rollouts::versions)
        .call(rollouts::set_desired)
        .call(rollouts::remove_desired);
    catalogue.call(rollouts::start).call(rollouts::cancel);
    catalogue.section("System").stream(system::events).call(system::settings).call(system::update_settings);
    catalogue.call(webhooks::create).call(webhooks::list).call(webhooks::remove).call(webhooks::deliveries);
    catalogue.stream(backup::download).at(Venue::Anywhere);
    catalogue
});
