title: Focal weights and the dynamic temperature
base: bases/cpu.yaml
settings: {loss.policy_every: 50}
variants:
  softmax: {loss.kind: softmax}
  focal: {loss.kind: softmax, loss.focal_gamma: 2}
  dynamic τ: {loss.kind: softmax, loss.scale_policy: dynamic}
  focal, dynamic τ, one way:
    loss: {kind: softmax, focal_gamma: 2, scale_policy: dynamic, direction: image_to_text}
  sigmoid: {}
  focal sigmoid: {loss.focal_gamma: 2}
