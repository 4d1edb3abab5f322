/*
 * Tells a response from a buffer that the device returned without writing it.
 *
 * Zero means success, so a cleared response would pass for a completed command.
 * Before a request is sent, its response code is set to one that no device uses.
 *
 * SPDX-License-Identifier: BSD-3-Clause
 */
#ifndef VIOSCSI_RESPONSE_H
#define VIOSCSI_RESPONSE_H

#define VIOSCSI_RESPONSE_UNWRITTEN 0xFF

#endif
