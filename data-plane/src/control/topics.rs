//! The jobs by which an operator sees a tenant's topics and their presence.

use belfry_proto::{
    Job, JobKind, JobResult, ListTopicsRequest, LiveTopic, NamedTopic, PresenceState, TopicAnswer,
    TopicQuery,
};
use belfry_protocol::Topic;
use prost::Message;

use crate::occupancy::{Occupancy, Unanswered};
use crate::tenant::Directory;

/// An answer shares the session with heartbeats, and must not hold them up.
const MAX_ANSWER_BYTES: usize = 1024 * 1024;

pub(super) async fn run(job: Job, directory: &Directory) -> JobResult {
    let failure = |cause: &str| JobResult { error: Some(cause.into()), ..JobResult::default() };
    let Some(tenant) = directory.find_by_name(&job.tenant).await else {
        return failure("The node lacks the tenant");
    };
    let (kind, query) = (job.kind(), job.topic_query.unwrap_or_default());
    let answer = match kind {
        JobKind::Presence => presence(&tenant.occupancy, query).await,
        _ => list(&tenant.occupancy, query).await,
    };
    match answer {
        Ok(answer) => JobResult { topic_answer: Some(answer), ..JobResult::default() },
        Err(Unanswered) => failure("A node has not answered, so the list would not be whole"),
    }
}

async fn list(occupancy: &Occupancy, query: TopicQuery) -> Result<TopicAnswer, Unanswered> {
    let request = ListTopicsRequest {
        tenant: occupancy.tenant.id.to_string(),
        prefix: query.prefix,
        is_private: None,
        after: query.topic.map(|after| (&Topic::named(&after.name, after.is_private)).into()),
        // One more shows whether there is another page.
        limit: query.limit.saturating_add(1),
    };
    let found = occupancy.topics(request).await?;
    let topics = found.iter().take(query.limit as usize).map(|(topic, &subscribers)| LiveTopic {
        topic: Some(NamedTopic { name: topic.name().into(), is_private: topic.is_private }),
        subscribers,
    });
    let topics = as_many_as_fit(topics);
    let left_out = (found.len() - topics.len()) as u64;
    Ok(TopicAnswer { topics, left_out, ..TopicAnswer::default() })
}

async fn presence(occupancy: &Occupancy, query: TopicQuery) -> Result<TopicAnswer, Unanswered> {
    let NamedTopic { name, is_private } = query.topic.unwrap_or_default();
    let by_key = occupancy.presence(Topic::named(&name, is_private)).await?;
    let total: usize = by_key.values().map(Vec::len).sum();
    let presence = as_many_as_fit(by_key.into_iter().flat_map(|(key, states)| {
        states.into_iter().map(move |state| PresenceState { key: key.clone(), state })
    }));
    let left_out = (total - presence.len()) as u64;
    Ok(TopicAnswer { presence, left_out, ..TopicAnswer::default() })
}

/// The last one may go over the limit, so that even a large first one is shown.
fn as_many_as_fit<T: Message>(items: impl Iterator<Item = T>) -> Vec<T> {
    let (mut fitting, mut bytes) = (Vec::new(), 0);
    for item in items {
        if bytes >= MAX_ANSWER_BYTES {
            break;
        }
        bytes += item.encoded_len();
        fitting.push(item);
    }
    fitting
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_ends_with_the_entry_that_fills_it() {
        let entry = PresenceState { key: "k".into(), state: "x".repeat(MAX_ANSWER_BYTES / 2) };
        assert_eq!(as_many_as_fit(std::iter::repeat_n(entry, 5)).len(), 2);
    }
}
