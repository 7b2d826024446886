// f16 has three more bits than bf16, but holds only magnitudes from 6e-5 to 65,504 with all of
// them. A forward pass scales each operand into that range, which can double its time. A
// backward pass makes an *attempt* without any scales instead, and *watches* whether that was safe:
//
//     stage                   does
//     clear                   zeroes the buffer of magnitudes
//     the watched stages      compute the gradients in f16, and record magnitudes by `tile.watch`
//     judge                   decides for each sequence whether those were in range
//     the repeated stages     compute them again in bf16, for the sequences where they were not
//
// A *site* is one operand or one result of one kernel. Its *level* is that of its largest entry in
// all the tokens and heads of a sequence; each level is a factor of four. A sequence is repeated if
//
// 1. a site has the last level, so something may have overflowed, or is a NaN;
// 2. a site is small throughout, so most of its entries have lost bits, or have become zero; or
// 3. an operand is far larger than a result. Where a site is small in some tokens only, its entries
//    there are off by up to 2^-25. That matters only if a large operand multiplies them, and the
//    result has nothing larger to hide it.
//
// The repeated stages also keep a NaN from the tokens that it cannot reach, so an attempt need not.
#pragma once

#include "dialect/contract/Plan.h"
#include "dialect/tile/TileOps.h"

namespace recurc::magnitudes {

/// What a site stores at its level. The buffer holds zero at the levels that it has not met.
inline constexpr int kOperandTag = 1, kResultTag = 2;

/// Head h writes to copy h mod kCopies of each site. With one copy, the stores of all SMs would
/// queue at a few words of L2.
inline constexpr int kCopies = 16;
inline constexpr int kWordsOfSite = kCopies * tile::kWatchLevels;
/// The place of the sites among the buffer's axes. Each watched kernel adds its own to their count.
inline constexpr int kSiteAxis = 1;

/// Rule 2: the levels up to this one lie below 2^-11. The typical entry beside a maximum of that
/// size is a quarter of it, which is still a normal f16 number.
inline constexpr int kLastSmallLevel = 1;
/// Rule 3: the most levels by which an operand may exceed a result. Six levels apart, the operand
/// is less than 2^14 times the result. It then magnifies an error of 2^-25 to at most 2^-11 of the
/// result, which is no more than rounding that to f16 takes.
inline constexpr int kWidestGap = 6;

} // namespace recurc::magnitudes
