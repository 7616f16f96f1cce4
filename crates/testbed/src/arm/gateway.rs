//! What stands before the resources: tokens, throttling, faults and the log.

use std::{fs::File, io::Write, time::Instant};

use serde_json::Value;

use super::{
    Cloud, Effect, Fault, Refusal,
    http::{Reply, Request},
    id,
    login::Login,
    protocol::Protocol,
    resource::Resource,
};

/// One request, and how it was answered.
#[derive(Clone, Debug)]
pub struct Call {
    pub method: String,
    pub path: String,
    /// Null unless it is JSON.
    pub body: Value,
    /// Whether it had `If-Match` or `If-None-Match`.
    pub conditional: bool,
    /// 0 if it got no answer.
    pub status: u16,
    /// The error's code, if any.
    pub code: String,
    pub at: Instant,
}

impl Call {
    pub fn is_write(&self) -> bool {
        self.method != "GET" && is_managed(&self.path)
    }

    /// Such as `PUT loadBalancers/web`.
    pub fn summary(&self) -> String {
        format!("{} {}", self.method, self.path.splitn(8, '/').nth(7).unwrap_or(&self.path))
    }
}

#[derive(Default)]
pub struct Gateway {
    pub url: String,
    pub cloud: Cloud,
    pub login: Login,
    pub faults: Vec<Fault>,
    pub calls: Vec<Call>,
    pub is_holding: bool,
    pub access_log: Option<File>,
    /// The tokens taken from the buckets of reads, writes and deletes, and when that was so.
    spent: [Option<(f64, Instant)>; 3],
}

pub enum Answer {
    Reply(Reply),
    Close,
    Hold,
}

impl Gateway {
    pub fn answer(&mut self, request: &Request) -> Answer {
        self.cloud.advance();
        let mut call = Call {
            method: request.method.clone(),
            path: request.path.clone(),
            body: serde_json::from_slice(&request.body).unwrap_or_default(),
            conditional: request.header("if-match").or(request.header("if-none-match")).is_some(),
            status: 0,
            code: String::new(),
            at: Instant::now(),
        };
        let answer = self.suffer(request, &call);
        self.is_holding |= matches!(answer, Answer::Hold);
        if let Answer::Reply(reply) = &answer {
            (call.status, call.code) = (reply.status, reply.body["error"]["code"].text().into());
        }
        if let Some(log) = &mut self.access_log {
            let line = format!("{} {} {}\n", call.method, call.path.escape_debug(), call.status);
            if let Err(error) = log.write_all(line.as_bytes()) {
                eprintln!("cannot write the access log: {error}");
            }
        }
        self.calls.push(call);
        answer
    }

    fn suffer(&mut self, request: &Request, call: &Call) -> Answer {
        let Some(struck) = self.faults.iter_mut().position(|fault| fault.strikes(call)) else {
            return Answer::Reply(self.reply(request, call));
        };
        let after = match &mut self.faults[struck].effect {
            Effect::Refuse(refusal) => return Answer::Reply(refusal.clone().into()),
            Effect::Throttle(seconds) => return Answer::Reply(throttled(*seconds)),
            Effect::Hold { applied: false } => return Answer::Hold,
            Effect::Hold { applied: true } => Answer::Hold,
            Effect::LoseReply => Answer::Close,
            Effect::TimeOut => {
                let message = "The gateway did not receive a response within the time period.";
                Answer::Reply(Refusal::new(504, "GatewayTimeout", message).into())
            }
            Effect::Race(writer) => {
                writer(&mut self.cloud);
                return Answer::Reply(self.reply(request, call));
            }
            Effect::Slow(time) => {
                let usual = std::mem::replace(&mut self.cloud.behaviour().write_delay, *time);
                let reply = self.reply(request, call);
                self.cloud.behaviour().write_delay = usual;
                return Answer::Reply(reply);
            }
            Effect::FailOperation => return Answer::Reply(self.reply_to(request, call, true)),
        };
        self.reply(request, call);
        after
    }

    fn reply(&mut self, request: &Request, call: &Call) -> Reply {
        self.reply_to(request, call, false)
    }

    fn reply_to(&mut self, request: &Request, call: &Call, doomed: bool) -> Reply {
        if !is_managed(&request.path) {
            return self.login.answer(&self.url, request);
        }
        if let Err(refusal) = self.login.check(request) {
            return refusal.into();
        }
        let (bucket, left) = match self.spend(&request.method) {
            Ok(spent) => spent,
            Err(seconds) => return throttled(seconds),
        };
        let mut protocol = Protocol { cloud: &mut self.cloud, url: &self.url, request, doomed };
        let result = protocol.answer(&call.body);
        let behaviour = &self.cloud.store.behaviour;
        let mut reply = match result {
            Ok(reply) => reply,
            Err(refusal)
                if ["ResourceNotFound", "ResourceGroupNotFound"].contains(&&*refusal.code) =>
            {
                return Reply::from(refusal).with("x-ms-failure-cause", Some("gateway"));
            }
            Err(refusal) if behaviour.vague_refusals => refusal.vague().into(),
            Err(refusal) => refusal.into(),
        };
        if behaviour.changes_case {
            shout_groups(&mut reply.body);
        }
        let header = format!("x-ms-ratelimit-remaining-subscription-global-{bucket}");
        reply.with(&header, left.filter(|_| behaviour.sends_rate_headers))
    }

    /// Takes a token, and names the bucket and what is left. Fails with the seconds to wait.
    fn spend(&mut self, method: &str) -> Result<(&'static str, Option<u32>), u32> {
        let Some(limits) = self.cloud.store.behaviour.limits else { return Ok(("", None)) };
        let (index, name, bucket) = match method {
            "GET" => (0, "reads", limits.reads),
            "DELETE" => (2, "deletes", limits.deletes),
            _ => (1, "writes", limits.writes),
        };
        let refilled =
            |(spent, at): (f64, Instant)| spent - at.elapsed().as_secs_f64() * bucket.per_second;
        let spent = self.spent[index].map_or(0.0, refilled).max(0.0) + 1.0;
        if spent > bucket.size {
            return Err(((spent - bucket.size) / bucket.per_second).ceil() as u32);
        }
        self.spent[index] = Some((spent, Instant::now()));
        Ok((name, Some((bucket.size - spent) as u32)))
    }
}

fn is_managed(path: &str) -> bool {
    path.split('/').nth(1).is_some_and(|first| id::same(first, "subscriptions"))
}

fn throttled(seconds: u32) -> Reply {
    let message = format!("Too many requests. Please try again after '{seconds}' seconds.");
    let refusal = Refusal::new(429, "SubscriptionRequestsThrottled", message);
    Reply::from(refusal).with("retry-after", Some(seconds))
}

fn shout_groups(value: &mut Value) {
    match value {
        Value::String(id) if is_managed(id) => {
            let group = id::group(id);
            let name = group.len() - id::name(group).len()..group.len();
            id[name].make_ascii_uppercase();
        }
        Value::Array(items) => items.iter_mut().for_each(shout_groups),
        Value::Object(fields) => fields.values_mut().for_each(shout_groups),
        _ => {}
    }
}
