//! What becomes of each line that the agent writes.

use super::dialect::{Form, Message, Purpose};
use super::{Awaited, Bytes, Exchange, Open, Outgoing, Session, lines};
use crate::adapters::acp::Side;

/// The most sessions that are remembered.
const SESSIONS: usize = 256;

impl Exchange {
    pub(super) fn take_output(&mut self, bytes: &[u8]) {
        let Some(protocol) = self.framing() else {
            // A socket cannot say how much of a message was read, so small ones leave little to read twice.
            return bytes.split_inclusive(|byte| *byte == b'\n').for_each(|piece| self.pass_on(piece.to_vec()));
        };
        for line in lines(&mut self.agent_line, bytes) {
            self.take_agent_line(protocol.read(&line), line);
        }
    }

    fn take_agent_line(&mut self, Message { form, purpose, session }: Message, line: Vec<u8>) {
        let mut message = Outgoing { number: self.number(), bytes: Bytes(line), ..Outgoing::default() };
        match (form, purpose) {
            (Form::Request(id), _) => {
                message.opens = Some(Open::Request(id.text));
                // Codex asks again when a thread is resumed.
                let is_open = |other: &Outgoing| other.opens == message.opens;
                if self.to_host.iter().any(is_open) {
                    return;
                } else if self.in_hand.iter().any(is_open) {
                    return self.to_host.push_back(message);
                }
            }
            (Form::Answer { id, failed }, purpose) => {
                if let Some(place) = self.awaited.iter().position(|request| request.agent_id == id.text) {
                    let request = self.awaited.remove(place);
                    self.seen.push((Side::Agent, message.number, message.bytes.0.clone()));
                    let ends_turn = matches!(purpose, Purpose::TurnEnded { .. });
                    return self.take_answer(request, message.bytes, failed, ends_turn, session);
                }
            }
            (Form::Withdrawal(id), _) => self.close_request(&id.text),
            (Form::Notice, Purpose::TurnBegan) => message.opens = Some(Open::Turn(session)),
            (Form::Notice, Purpose::TurnEnded { prompts }) => {
                message.settles = self.end_prompts(&session, prompts.as_deref(), &message.bytes);
                message.closes = Some(Open::Turn(session));
            }
            (Form::Notice, _) => {}
        }
        self.seen.push((Side::Agent, message.number, message.bytes.0.clone()));
        self.to_host.push_back(message);
    }

    /// Keeps what a later host may ask for again, and gives the answer to the host that waits for it, if one does.
    fn take_answer(
        &mut self,
        request: Awaited,
        mut answer: Bytes,
        failed: bool,
        ends_turn: bool,
        named: Option<String>,
    ) {
        let (id, mut settles) = (request.session.or(named), Vec::new());
        let known = self.sessions.iter().find(|session| Some(&session.id) == id.as_ref());
        match (&request.purpose, failed) {
            (Purpose::Handshake, false) => drop(self.greeting.get_or_insert_with(|| answer.clone())),
            (Purpose::NewSession { .. } | Purpose::ResumeSession, false) if known.is_none() => {
                let made = Some(request.purpose).filter(|purpose| *purpose != Purpose::ResumeSession);
                self.sessions.drain(..self.sessions.len().saturating_sub(SESSIONS - 1));
                self.sessions.extend(id.map(|id| Session { id, made, answer: answer.clone() }));
            }
            // The agent has the session in memory, even if it cannot load it from its files.
            (Purpose::ResumeSession, true) if self.host > 0 => {
                answer = known.map_or(answer, |session| session.answer.clone());
            }
            (Purpose::Prompt { .. }, _) => {
                if let Some(prompt) = self.prompts.iter_mut().find(|prompt| prompt.number == request.number) {
                    prompt.answer = Some(answer.clone());
                    prompt.is_over = failed || ends_turn;
                    settles.extend(prompt.is_over.then_some(prompt.number));
                }
            }
            _ => {}
        }
        if let Some(id) = request.host_id {
            let answer = self.answer_with(&answer.0, &id, settles);
            self.to_host.push_back(answer);
        }
    }

    /// Gives the numbers of the prompts that a turn's end answers. An agent may fold several into one turn.
    fn end_prompts(&mut self, session: &Option<String>, named: Option<&[String]>, ending: &Bytes) -> Vec<u64> {
        let mut ended = Vec::new();
        for prompt in self.prompts.iter_mut().filter(|prompt| prompt.session == *session && !prompt.is_over) {
            let is_for_later = self.awaited.iter().any(|request| request.number == prompt.number)
                || named.zip(prompt.id.as_ref()).is_some_and(|(named, id)| !named.contains(id));
            if !is_for_later {
                (prompt.is_over, prompt.ending) = (true, Some(ending.clone()));
                ended.push(prompt.number);
            }
        }
        ended
    }
}
