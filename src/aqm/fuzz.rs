//! The fuzz target for flow classification and the fair queue.

use std::time::{Duration, Instant};

use arbitrary::Unstructured;

use super::fq_codel::FqCodel;
use crate::fuzzing::next;
use crate::packet::{Classifier, mark_congestion};

/// Classifies, marks and queues the frames in `input`.
pub fn flows(input: &[u8]) {
    let (mut input, classifier) = (Unstructured::new(input), Classifier::default());
    let (mut queue, mut now, mut waiting) = (FqCodel::new(0), Instant::now(), 0);
    let mut buffer = [0; 256];
    while !input.is_empty() {
        let (len, step) = (next::<u8>(&mut input), next::<u8>(&mut input));
        let frame = input.bytes(input.len().min(len.into())).unwrap();
        let (flow, mut marked) = (classifier.flow(frame), frame.to_vec());
        let changes = if mark_congestion(&mut marked) { 3 } else { 0 };
        assert!(frame.iter().zip(&marked).filter(|(old, new)| old != new).count() <= changes);
        assert_eq!(classifier.flow(&marked), flow);

        for _ in 0..step % 4 {
            queue.enqueue(flow, frame, now);
            waiting += 1;
        }
        now += Duration::from_millis(step.into());
        waiting -= usize::from(queue.dequeue(&mut buffer, Some(now)).is_some());
        waiting -= queue.take_losses().delayed;
        assert_eq!(queue.len(), waiting);
    }
}
