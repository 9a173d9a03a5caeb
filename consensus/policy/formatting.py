"""Formats a policy as text."""

from typing import Any

from consensus.core.formatting import TextTable
from consensus.data.scaling import ScoreScaler
from consensus.policy.schema import ALL_ROWS_GROUP, PolicyGroup, ThresholdRule
from consensus.stats.intervals import compute_wilson_interval


def format_policy(policy: Any) -> str:
    """Return the `repr` of a `Policy`."""
    scale = policy.scales.get(policy.inputs[0], ScoreScaler()) if len(policy.inputs) == 1 else ScoreScaler()
    direction = "up to" if scale.lower_is_surer else "from"
    calibrator = str(type(policy.calibrator).__struct_config__.tag).replace("class_", "")
    score = policy.inputs[0] if len(policy.inputs) == 1 else f"a combination of {', '.join(policy.inputs)}"
    sources = ", ".join(f"{count:,} by {source}" for source, count in policy.labels.items())
    temperature = getattr(policy.calibrator, "temperature", None)
    detail = f" (T = {temperature:.3f})" if temperature else ""
    rows = [
        [
            name + " *" * (name == calibrator),
            *(
                f"{metrics[metric]:.4f}" if metric in metrics else "-"
                for metric in ("ece", "brier", "log_loss", "auroc")
            ),
        ]
        for name, metrics in policy.held_out.items()
    ]
    blocks = [
        f"Score: {score}. Calibrator: {calibrator}{detail}. Labels: {sources}.",
        TextTable(["cross-fitted", "ECE", "Brier", "log loss", "AUROC"], rows).to_text(),
    ]
    if not policy.group_header:
        group = policy.groups[ALL_ROWS_GROUP]
        start = (
            ""
            if group.threshold is None
            else f"{direction.capitalize()} a score of {scale.inverse_transform(group.threshold):.4g}: "
        )
        blocks.append(f"{start}{_format_group(policy.rule, group)}.")
    else:
        rows = [
            [
                name,
                f"{group.labelled:,}",
                "-" if group.threshold is None else f"{scale.inverse_transform(group.threshold):.4g}",
                _format_group(policy.rule.get_group_rule(name), group),
            ]
            for name, group in policy.groups.items()
        ]
        joint_guarantee = "The guarantee holds for all groups at once. " * (policy.rule.kind == "risk")
        other_groups = "model, prompt or group" if len(policy.sources) > 1 else "group"
        blocks += [
            TextTable([policy.group_header, "labels", direction, ""], rows).to_text(),
            f"{joint_guarantee}A row of any other {other_groups} abstains.",
        ]
    if policy.stopping is not None:
        blocks.append("Sampling stops early where the decision is settled; these figures are with that rule.")
    return "\n\n".join(blocks)


def _format_group(rule: ThresholdRule, group: PolicyGroup) -> str:
    if rule.max_risk and rule.delta:
        if group.threshold is not None:
            return (
                f"answer {group.coverage:.0%} of the questions, with at most {rule.max_risk * 100:g}% of those wrong, "
                f"at {(1 - rule.delta) * 100:g}% confidence"
            )
        remedy = (
            f"about {group.labels_needed:,} labels like these {group.labelled:,} would do it"
            if group.labels_needed
            else "even the most confident answers are wrong too often for more labels to help"
        )
        return f"No threshold can be certified for {rule.max_risk * 100:g}% risk, so every row abstains; {remedy}"
    if group.threshold is None or not group.answered:
        return f"answer {group.coverage:.0%} of the questions"
    low, high = group.risk_interval or compute_wilson_interval(group.wrong, group.answered)
    outcome = (
        f"answer {group.coverage:.0%} of the questions, of which about {group.wrong / group.answered:.1%} "
        f"[{low:.1%}, {high:.1%}] are wrong (cross-fitted; no guarantee)"
    )
    if rule.error_cost and rule.deferral_cost:
        cost = group.wrong * rule.error_cost + (group.labelled - group.answered) * rule.deferral_cost
        outcome += f", at an expected cost of {cost / group.labelled:.3g} a question"
    return outcome
