// One RL step and a replay, with nothing but stubs generated from proto/.
//
//   npm ci && npm run generate && node step.js http://localhost:50051 http://localhost:50052
import { createClient } from "@connectrpc/connect";
import { createGrpcTransport } from "@connectrpc/connect-node";
import { ModelService } from "./gen/samebits/v1/model_pb.js";
import { Outcome, ParityService } from "./gen/samebits/v1/parity_pb.js";
import { SamplingService } from "./gen/samebits/v1/sampling_pb.js";
import { TrainerService } from "./gen/samebits/v1/trainer_pb.js";

const authorize = (next) => (request) => {
  const token = process.env.SAMEBITS_CLIENT_TOKEN;
  if (token) request.header.set("authorization", `Bearer ${token}`);
  return next(request);
};
const [trainerSide, paritySide] = process.argv
  .slice(2)
  .map((baseUrl) => createGrpcTransport({ baseUrl, interceptors: [authorize] }));
const trainer = createClient(TrainerService, trainerSide);

const { session } = await trainer.createSession({ config: { rank: 4, seed: 0n } });
const call = { sessionId: session.sessionId, incarnation: session.incarnation };

async function sample() {
  const { adapterDigest } = await trainer.publish({ call });
  const request = { adapterDigest, promptIds: [5, 9, 14], numSamples: 1, maxTokens: 8, ignoreEos: true, seed: 1n };
  const { rollouts } = await createClient(SamplingService, trainerSide).sample({ ...request, sampling: { topP: 0.9 } });
  return rollouts[0];
}

// Row t scores the token after it. The prompt's rows are not scored.
const first = await sample();
const start = first.promptIds.length - 1;
const padded = (padding, values) => [...Array(start).fill(padding), ...values];
const datum = {
  inputTokens: [...first.promptIds, ...first.outputIds.slice(0, -1)],
  targetTokens: padded(-100, first.outputIds),
  logprobs: padded(0, first.logprobs),
  advantages: padded(0, first.outputIds.map(() => 1)),
  sampledSpans: [{ start, end: start + first.outputIds.length, sampling: first.sampling }],
};
const { metrics } = await trainer.forwardBackward({ call, work: { data: [datum], lossFn: "importance_sampling" } });
const stepped = await trainer.optimStep({ call, adam: { learningRate: 1e-3 } });

// The parity service needs the adapter, which streams from one server to the other.
const second = await sample();
async function* adapter() {
  const pieces = createClient(ModelService, trainerSide).downloadAdapter({ adapterDigest: second.adapterDigest });
  for await (const { chunk } of pieces) yield { chunk };
}
await createClient(ModelService, paritySide).uploadAdapter(adapter());
const { verdict } = await createClient(ParityService, paritySide).replay({ rollouts: [second] });
await trainer.closeSession({ call });

console.log(
  JSON.stringify({
    sampled: metrics["sampled_tokens:sum"],
    differing: metrics["differing_tokens:sum"],
    step: stepped.metrics.step,
    adapterChanged: first.adapterDigest !== second.adapterDigest,
    replay: Outcome[verdict.outcome],
    replayed: Number(verdict.tokensCompared),
  }),
);
