//! A job of Windows's Task Scheduler, from its XML file.

use drover_model::crons::ScheduledTask;
use drover_schema::CrontabFile;
use roxmltree::{Document, Node};

/// The parser recurses, and a real task has a few dozen.
const MAX_TAGS: usize = 600;

pub fn read(CrontabFile { path, text, error, .. }: CrontabFile) -> ScheduledTask {
    let task = error.map_or_else(|| parse(&text), Err);
    ScheduledTask {
        name: path,
        ..task.unwrap_or_else(|why| ScheduledTask { error: Some(why), ..ScheduledTask::default() })
    }
}

fn child<'a>(node: Node<'a, 'a>, name: &str) -> Option<Node<'a, 'a>> {
    node.children().find(|child| child.has_tag_name(name))
}

/// Its name, and then each setting in it.
fn describe(node: Node) -> String {
    let leaves =
        node.descendants().skip(1).filter(|part| part.is_element() && part.first_element_child().is_none());
    let settings = leaves.map(|leaf| match leaf.text().map(str::trim).filter(|text| !text.is_empty()) {
        Some(text) => format!(" {}={text}", leaf.tag_name().name()),
        None => format!(" {}", leaf.tag_name().name()),
    });
    std::iter::once(node.tag_name().name().into()).chain(settings).collect()
}

fn parse(bytes: &[u8]) -> Result<ScheduledTask, String> {
    // Its byte order mark says if it is UTF-16, as it usually is.
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    if text.matches('<').count() > MAX_TAGS {
        return Err(format!("it has over {MAX_TAGS} tags"));
    }
    let document = Document::parse(&text).map_err(|error| format!("it is not XML: {error}"))?;
    let at = |path: &[&str]| path.iter().try_fold(document.root_element(), |node, name| child(node, name));
    let parts =
        |name| at(&[name]).iter().flat_map(Node::children).filter(Node::is_element).collect::<Vec<_>>();
    let command_line = |action: Node| {
        let words = ["Command", "Arguments"].map(|name| child(action, name).and_then(|part| part.text()));
        words[0].map(|_| words.into_iter().flatten().collect::<Vec<_>>().join(" "))
    };
    Ok(ScheduledTask {
        enabled: at(&["Settings", "Enabled"])
            .and_then(|node| node.text())
            .is_none_or(|text| !matches!(text.trim(), "false" | "0")),
        user: ["UserId", "GroupId"]
            .iter()
            .find_map(|name| at(&["Principals", "Principal", name])?.text())
            .map(Into::into),
        triggers: parts("Triggers").into_iter().map(describe).collect(),
        actions: parts("Actions")
            .into_iter()
            .map(|action| command_line(action).unwrap_or_else(|| describe(action)))
            .collect(),
        ..ScheduledTask::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_task_reads_the_same_in_both_encodings_and_a_bad_one_says_why() {
        let xml = r#"<?xml version="1.0" encoding="UTF-16"?>
            <Task xmlns="http://schemas.microsoft.com/windows/2004/02/mit/task">
              <Triggers><CalendarTrigger><StartBoundary>2027-01-01T02:30:00</StartBoundary>
                <ScheduleByWeek><DaysOfWeek><Monday /></DaysOfWeek></ScheduleByWeek></CalendarTrigger><BootTrigger /></Triggers>
              <Principals><Principal><UserId>S-1-5-18</UserId></Principal></Principals>
              <Settings><Enabled>false</Enabled></Settings>
              <Actions><Exec><Command>备份.exe</Command><Arguments>/a &amp; b</Arguments></Exec></Actions>
            </Task>"#;
        let task =
            parse(&format!("\u{feff}{xml}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>())
                .unwrap();
        assert_eq!(task, parse(xml.as_bytes()).unwrap());
        assert_eq!((task.enabled, task.user.as_deref()), (false, Some("S-1-5-18")));
        assert_eq!(
            task.triggers,
            ["CalendarTrigger StartBoundary=2027-01-01T02:30:00 Monday", "BootTrigger"]
        );
        assert_eq!(task.actions, ["备份.exe /a & b"]);
        assert!(parse(b"<Task>").unwrap_err().contains("not XML"));
        assert!(parse("<a>".repeat(100_000).as_bytes()).unwrap_err().contains("tags"));
    }
}
